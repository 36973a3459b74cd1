"""Turns a typed function into an HTTP route, so that one declaration also gives its OpenAPI."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ctrlplane._schema.arguments import check_name
from ctrlplane._schema.errors import Rejected
from ctrlplane._schema.limits import MAX_BODY_BYTES
from ctrlplane._schema.protocol import DEFAULT_SCOPE
from ctrlplane._server.services.services import Services
from ctrlplane._server.services.validation import as_rejection, check_request

T = TypeVar("T")
Function = Callable[..., Awaitable[Any]]

SERVICES = web.AppKey("services", Services)
JSON = "application/json"
QUERY_DEFAULTS = {"scope": DEFAULT_SCOPE, "alias": None, "prefix": None}


@dataclass(frozen=True)
class Route:
    """One route and the function that serves it.

    The function's parameters are filled by name. It may take `services`, `request`, `body` and the
    query parameters in QUERY_DEFAULTS. The body and the query are validated before it runs.
    """

    method: str
    path: str
    function: Function
    parameters: dict[str, Any]  # the type of each parameter, by name
    result: Any
    media_type: str
    is_open: bool  # whether the route is served without a token

    async def serve(self, request: web.Request) -> web.StreamResponse:
        arguments: dict[str, object] = {}
        for name, model in self.parameters.items():
            if name in QUERY_DEFAULTS:
                arguments[name] = _query_value(request, name)
            elif name == "body":
                arguments[name] = await _body(request, model)
            else:
                arguments[name] = request.app[SERVICES] if name == "services" else request
        result = await self.function(**arguments)
        return result if isinstance(result, web.StreamResponse) else reply(result)


class Routes(list[Route]):
    def add(
        self, method: str, path: str, *, media_type: str = JSON, is_open: bool = False
    ) -> Callable[[Function], Function]:
        def declare(function: Function) -> Function:
            types = inspect.get_annotations(function)
            result = types.pop("return")
            self.append(Route(method, path, function, types, result, media_type, is_open))
            return function

        return declare


def reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type=JSON)


def _query_value(request: web.Request, name: str) -> str:
    if (value := request.query.get(name, QUERY_DEFAULTS[name])) is None:
        raise Rejected(f"the request names no {name}")
    with as_rejection():
        return check_name(name, value)


async def _body(request: web.Request, model: type[T]) -> T:
    if (request.content_length or 0) > MAX_BODY_BYTES:  # Refuse it before it is in memory.
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        body = msgspec.json.decode(await request.read(), type=model)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Rejected(f"the body is not a valid {model.__name__}: {error}") from None
    with as_rejection():
        check_request(body)
    return body
