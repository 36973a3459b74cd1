"""Turns a typed function into an HTTP route, so that one declaration also gives its OpenAPI."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ctrlplane._schema.arguments import check_name
from ctrlplane._schema.errors import Rejected
from ctrlplane._schema.limits import MAX_BODY_BYTES, MAX_OPERATOR_BODY_BYTES
from ctrlplane._schema.protocol import DEFAULT_SCOPE
from ctrlplane._schema.uploads import UPLOAD_HEADER
from ctrlplane._server.http.unknown_fields import FieldCheck, unknown
from ctrlplane._server.services import uploads
from ctrlplane._server.services.services import Services
from ctrlplane._server.services.validation import as_rejection, check_request

T = TypeVar("T")
Function = Callable[..., Awaitable[Any]]

SERVICES = web.AppKey("services", Services)
JSON = "application/json"
QUERY_DEFAULTS = {"scope": DEFAULT_SCOPE, "alias": None, "prefix": None}

_field_check: Callable[[type], FieldCheck] = functools.cache(FieldCheck)


class _TooLarge(Rejected):
    _status = 413


@dataclass(frozen=True)
class Route:
    """One route and the function that serves it.

    The function's parameters are filled by name. It may take `services`, `request`, `body` and the
    query parameters in QUERY_DEFAULTS. The body and the query are validated before it runs, and
    may hold nothing that it does not take.
    """

    method: str
    path: str
    function: Function
    parameters: dict[str, Any]  # the type of each parameter, by name
    result: Any
    media_type: str
    is_open: bool  # whether the route is served without a token

    async def serve(self, request: web.Request) -> web.StreamResponse:
        if not self.is_open:  # The page reads its own query, and a probe may add any.
            self._refuse_extras(request)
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

    def _refuse_extras(self, request: web.Request) -> None:
        if self.method == "GET" and request.body_exists:
            raise Rejected(f"GET {self.path} takes no body; use the query")
        for name in request.query:
            if name not in self.parameters or name not in QUERY_DEFAULTS:
                known = [it for it in self.parameters if it in QUERY_DEFAULTS]
                hint = ", but only a JSON body" if "body" in self.parameters and not known else ""
                raise Rejected(unknown("query parameter", name, known) + hint)
            if len(request.query.getall(name)) > 1:
                raise Rejected(f"the query parameter {name!r} is given twice")


class Routes(list[Route]):
    def add(
        self, method: str, path: str, *, media_type: str = JSON, is_open: bool = False
    ) -> Callable[[Function], Function]:
        def declare(function: Function) -> Function:
            types = inspect.get_annotations(function)
            result = types.pop("return")
            if "body" in types:
                _field_check(types["body"])  # It raises now for a model that it cannot check.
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
    limit = MAX_BODY_BYTES if hasattr(model, "caller") else MAX_OPERATOR_BODY_BYTES
    content = await _read(request, limit)
    if (label := request.headers.get(UPLOAD_HEADER)) is not None:
        content = await uploads.assemble(request.app[SERVICES].store, label, content, limit)
    if (mistake := _field_check(model).mistake_in(content)) is not None:
        raise Rejected(f"the body is not a valid {model.__name__}: {mistake}")
    try:
        body = msgspec.json.decode(content, type=model)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Rejected(f"the body is not a valid {model.__name__}: {error}") from None
    with as_rejection():
        check_request(body)
    return body


async def _read(request: web.Request, limit: int) -> bytes:
    chunks: list[bytes] = []
    size = 0
    # A body that states its length is refused before it is in memory.
    while max(size, request.content_length or 0) <= limit:
        if not (chunk := await request.content.readany()):
            return b"".join(chunks)
        chunks.append(chunk)
        size += len(chunk)
    raise _TooLarge(f"the body is over the limit of {limit} bytes for {request.path}")
