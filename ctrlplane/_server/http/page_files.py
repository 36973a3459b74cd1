"""Serves the static files of the status page, which need no token."""

from importlib import resources

from aiohttp import web

from ctrlplane._server.http.access import Need
from ctrlplane._server.http.routing import Function, Routes

_SCRIPTS = (
    *("api", "detail", "dom", "format", "graph"),
    *("names", "page", "regions", "sections", "table"),
)
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'"
)


def add_to(routes: Routes) -> None:
    files = [("/", "index.html", "text/html"), ("/page.css", "page.css", "text/css")]
    files += [(f"/{name}.js", f"{name}.js", "text/javascript") for name in _SCRIPTS]
    for path, name, media_type in files:
        routes.add("GET", path, Need.NOTHING, media_type=media_type)(_server_of(name, media_type))


def _server_of(name: str, media_type: str) -> Function:
    async def serve() -> web.Response:
        """Part of the status page."""
        text = resources.files(__package__).joinpath("page", name).read_text("utf-8")
        headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
        return web.Response(text=text, content_type=media_type, headers=headers)

    serve.__name__ = name.replace(".", "_")  # This is the operation's id in OpenAPI.
    return serve
