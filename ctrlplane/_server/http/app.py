"""Builds the aiohttp application, which turns errors into JSON."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from ctrlplane._schema.errors import ControlPlaneError, Rejected, Unauthorized, Unreachable
from ctrlplane._schema.limits import MAX_BODY_BYTES
from ctrlplane._schema.protocol import API_HEADER, API_VERSION, Failure
from ctrlplane._server.http.access import Authenticator
from ctrlplane._server.http.routes import ROUTES
from ctrlplane._server.http.routing import AUTHENTICATOR, SERVICES, reply
from ctrlplane._server.services.services import Services
from ctrlplane._server.store.interface import StoreError

_log = logging.getLogger("ctrlplane")


def build_app(services: Services, token: str | None) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app[SERVICES] = services
    app[AUTHENTICATOR] = Authenticator(token)
    app.on_response_prepare.append(_add_api_header)
    app.add_routes(web.route(route.method, route.path, route.serve) for route in ROUTES)
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ControlPlaneError as error:
        return _error_response(error)
    except StoreError as error:
        _log.error("%s %s: %s", request.method, request.path, error)
        return _error_response(Unreachable(str(error)))
    except web.HTTPRequestEntityTooLarge:
        return _error_response(
            Rejected(f"the body is over the limit of {MAX_BODY_BYTES} bytes"), 413
        )
    except web.HTTPException as error:
        message = f"{request.method} {request.path}: {error.reason}; check the control plane's URL"
        response = _error_response(Rejected(message), error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response


async def _add_api_header(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[API_HEADER] = API_VERSION


def _error_response(error: ControlPlaneError, status: int | None = None) -> web.Response:
    response = reply(Failure.of(error), status or error._status)
    if isinstance(error, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
