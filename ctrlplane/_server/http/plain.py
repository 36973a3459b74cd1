"""Refuses plain HTTP from other hosts, on a server that speaks TLS."""

import functools
import ipaddress
import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from ctrlplane._schema.addresses import canonical, without_zone
from ctrlplane._schema.errors import Unauthorized
from ctrlplane._schema.plain_http import PROBE_PATH, TLS_REQUIRED_HEADER
from ctrlplane._schema.protocol import Failure
from ctrlplane._server.http.routing import reply

_HARMLESS_PATHS = (PROBE_PATH, "/openapi.json")
_REMEMBERED_PEERS = 1024
_REFUSAL = Unauthorized(
    "from other hosts this control plane takes only https://; a meshrdma client needs its token, "
    "in MESHRDMA_TOKEN, and a proxy without TLS needs `ctrlplane serve --plain-http`"
)

_log = logging.getLogger("ctrlplane")


def refuse_from_other_hosts(app: web.Application) -> None:
    warn_once = functools.lru_cache(_REMEMBERED_PEERS)(_warn_of_leak)

    @web.middleware
    async def refuse(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.secure or _is_from_this_host(request):
            return await handler(request)
        if "Authorization" in request.headers:
            warn_once(request.remote)
        if request.path in _HARMLESS_PATHS:
            response = await handler(request)
        elif request.path == "/":  # The page would ask for the token.
            response = reply(Failure.of(_REFUSAL), 307)
            response.headers["Location"] = f"https://{request.host}{request.rel_url}"
        else:  # Status 401 would invite the client to send its token.
            response = reply(Failure.of(_REFUSAL), 403)
        response.headers[TLS_REQUIRED_HEADER] = "required"
        return response

    app.middlewares.insert(0, refuse)


def _is_from_this_host(request: web.Request) -> bool:
    """A connection to one of the host's own addresses comes from that same address."""
    if request.remote is None or (own := request.get_extra_info("sockname")) is None:
        return False
    peer = without_zone(canonical(request.remote))
    if ipaddress.ip_address(peer).is_loopback:
        return True
    return peer == without_zone(canonical(own[0]))


def _warn_of_leak(peer: str | None) -> None:
    _log.warning(
        "a request from %s carried a token in plain HTTP, so anyone on its path may have read it; "
        "move that client to https://, and change the token",
        peer,
    )
