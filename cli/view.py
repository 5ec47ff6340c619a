"""`opulate view`."""

from __future__ import annotations

import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

import click

from opulate.base.errors import FormatError, UnsupportedError, import_extra, printable
from opulate.base.files import describe_foreign, file_kind, is_v0, read_source
from opulate.cli.console import say
from opulate.cli.netron_server import LOOPBACK, NetronServer
from opulate.cli.options import model_argument
from opulate.graph import load
from opulate.graph.names import file_stems

_SUFFIXES = {"tensorflow": "pb", "caffe": "prototxt"}


@click.command()
@model_argument
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: a free one]")
@click.option("--browser/--no-browser", default=True, help="Whether to open the page.")
def command(path: Path, port: int, browser: bool) -> None:
    """Show a model in Netron, served to this machine only."""
    with server_for(path, port) as server:
        url = f"http://{LOOPBACK}:{server.server_address[1]}"
        say(f"Serving {path} at {url} until Ctrl-C")
        if browser:  # opening a browser that runs in the terminal returns only when it ends
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        with suppress(KeyboardInterrupt):
            server.serve_forever()


def server_for(path: Path, port: int) -> NetronServer:
    """The model need not be valid."""
    netron = import_extra("netron", "view")
    data = read_source(path)[0]
    kind = file_kind(data)
    if kind == "unknown":
        raise FormatError(f"{printable(str(path))}: {describe_foreign(data)}")
    if is_v0(data):  # which Netron does not read
        data = load(path).to_bytes()
    name = f"{file_stems([path.stem])[0]}.{_SUFFIXES.get(kind, kind)}"  # safe in HTML and in a URL
    try:
        return NetronServer(port, Path(netron.__path__[0]), name, data)
    except OSError as error:
        raise UnsupportedError(f"cannot serve on port {port}: {error.strerror}") from error
