"""Turns a typed function into an HTTP route, so that one declaration also gives its OpenAPI."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ctrlplane._schema.errors import Rejected
from ctrlplane._schema.limits import MAX_BODY_BYTES
from ctrlplane._schema.protocol import DEFAULT_SCOPE
from ctrlplane._server.services.services import Plane
from ctrlplane._server.services.validation import valid_name

T = TypeVar("T")
Function = Callable[..., Awaitable[Any]]

PLANE = web.AppKey("plane", Plane)
JSON = "application/json"
QUERY_DEFAULTS = {"scope": DEFAULT_SCOPE, "alias": None}


@dataclass(frozen=True)
class Route:
    """Its function takes any of `plane`, `request`, `body` and the names in QUERY_DEFAULTS."""

    method: str
    path: str
    function: Function
    parameters: dict[str, Any]  # their types
    result: Any
    media_type: str
    is_open: bool  # needs no token

    async def serve(self, request: web.Request) -> web.StreamResponse:
        arguments: dict[str, object] = {}
        for name, model in self.parameters.items():
            if name in QUERY_DEFAULTS:
                arguments[name] = valid_name(name, request.query.get(name, QUERY_DEFAULTS[name]))
            elif name == "body":
                arguments[name] = await _body(request, model)
            else:
                arguments[name] = request.app[PLANE] if name == "plane" else request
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


async def _body(request: web.Request, model: type[T]) -> T:
    if (request.content_length or 0) > MAX_BODY_BYTES:  # refuse it before it is in memory
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        return msgspec.json.decode(await request.read(), type=model)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Rejected(f"the body is not a valid {model.__name__}: {error}") from None
