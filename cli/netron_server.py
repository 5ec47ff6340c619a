"""A server on this machine for Netron's page and one model. The page can reach no other host.

Netron's own server would offer the model's whole folder, and a page that reports to third parties.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from urllib.parse import unquote

LOOPBACK = "127.0.0.1"

# The browser enforces this, whatever the scripts of any version of Netron try.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; form-action 'none'; frame-ancestors 'none'",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript",
    ".css": "text/css",
    ".json": "application/json",
    ".png": "image/png",
    ".ico": "image/x-icon",
}
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # a tunnel has its own port
_RELEASE = re.compile(rb'<meta name="(?:version|date)" content="[^"]*">')
_CONSENT = b"await consent();"  # which asks a third party for the user's country


class NetronServer(ThreadingTCPServer):
    """Serves the files of the `netron` package's folder, and `model` under a plain `name`."""

    daemon_threads = True
    allow_reuse_address = os.name == "posix"  # on Windows it would share a port that is in use

    def __init__(self, port: int, netron: Path, name: str, model: bytes) -> None:
        self.assets = {f"/{path.name}": path for path in netron.iterdir() if path.suffix in _TYPES}
        self.made: Mapping[str, tuple[str, bytes]] = {
            "/": (_TYPES[".html"], _page(self.assets.pop("/index.html"), name)),
            f"/data/{name}": ("application/octet-stream", model),
        }
        super().__init__((LOOPBACK, port), _Handler)

    def content(self, route: str) -> tuple[str, bytes] | None:
        """The media type and the bytes."""
        if path := self.assets.get(route):
            return _TYPES[path.suffix], path.read_bytes().replace(_CONSENT, b"")
        return self.made.get(route)


def _page(template: Path, name: str) -> bytes:
    """As version 0.0.0 Netron sends no telemetry, and with no date it demands no update."""
    facts = {"type": "Python", "version": "0.0.0", "file": f"/data/{name}", "name": name}
    tags = "".join(f'<meta name="{key}" content="{value}">' for key, value in facts.items())
    return _RELEASE.sub(b"", template.read_bytes()).replace(b"</head>", f"{tags}</head>".encode())


class _Handler(BaseHTTPRequestHandler):
    server: NetronServer

    def do_GET(self) -> None:
        # A web site could read the model by pointing a name of its own at this machine.
        is_own = _OWN_HOST.fullmatch(self.headers.get("Host", ""))
        found = self.server.content(unquote(self.path.partition("?")[0])) if is_own else None
        kind, body = found or ("text/plain", b"")
        with suppress(ConnectionError):  # the tab was closed
            self.send_response(HTTPStatus.OK if found else HTTPStatus.NOT_FOUND)
            for key, value in (_HEADERS | {"Content-Type": kind}).items():
                self.send_header(key, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
