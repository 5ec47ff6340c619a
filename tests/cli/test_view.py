import socket
import threading
from http.client import HTTPConnection
from pathlib import Path

import pytest

from opulate.cli.view import server_for
from support.command import EDGES, invoke

pytest.importorskip("netron")


@pytest.fixture
def get():
    model = Path("a&b'.ms")
    model.write_bytes(EDGES.read_bytes())
    Path("notes.txt").write_text("private")

    def get(path, **headers):
        connection = HTTPConnection(*server.server_address, timeout=30)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            return response.status, response.read(), response.headers

    with server_for(model, 0) as server:
        assert server.server_address[0] == "127.0.0.1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield get
        server.shutdown()


def test_only_the_model_is_served_and_only_under_this_machines_name(get):
    assert b'content="/data/a_b.ms"' in get("/")[1]
    assert get("/data/a_b.ms")[:2] == (200, EDGES.read_bytes())
    assert get("/data/a_b.ms", Host="localhost:8080")[0] == 200
    assert get("/data/a_b.ms", Host="site.invalid")[0] == 404
    assert get("/data/notes.txt")[0] == get("/server.py")[0] == 404


@pytest.mark.parametrize("path", ["/", "/worker.js", "/mslite-metadata.json?cb=1"])
def test_the_browser_is_told_to_reach_no_other_host(get, path):
    status, _, headers = get(path)
    rules = {n: rest for n, *rest in map(str.split, headers["Content-Security-Policy"].split(";"))}
    assert status == 200 and rules["default-src"] == ["'self'"]
    allowed = {source for sources in rules.values() for source in sources}
    assert allowed <= {"'self'", "'none'", "'unsafe-inline'", "data:", "blob:"}


def test_telemetry_and_the_demand_to_update_are_off(get):
    page, script = get("/")[1], get("/browser.js")[1]
    assert page.count(b'name="version"') == page.count(b'name="version" content="0.0.0"') == 1
    assert b'name="date"' not in page and b"consent()" not in script


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in invoke("view", EDGES, "--no-browser", "--port", port).error
