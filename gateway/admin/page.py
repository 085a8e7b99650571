"""Serves the dashboard's files. They hold no data, so they need no token."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from gateway.admin.common import needs

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " img-src data:; form-action 'none'; frame-ancestors 'none'"
)


def routes() -> list[web.RouteDef]:
    texts = {
        file.name: file.read_text("utf-8")
        for file in files("gateway.admin").joinpath("dashboard").iterdir()
        if PurePath(file.name).suffix in _TYPES
    }

    @needs("anyone")
    async def serve(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in texts:
            return web.Response(status=404, text="the dashboard has no such file\n")
        return web.Response(
            text=texts[name],
            content_type=_TYPES[PurePath(name).suffix],
            headers={"Content-Security-Policy": _POLICY},
        )

    return [web.get("/", serve), web.get("/dashboard/{name}", serve)]
