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
from ctrlplane._server.http.access import Authenticator, Need, Permissions
from ctrlplane._server.http.unknown_fields import FieldCheck, unknown
from ctrlplane._server.services import uploads
from ctrlplane._server.services.services import Services
from ctrlplane._server.services.validation import as_rejection, check_request

T = TypeVar("T", bound=msgspec.Struct)
Function = Callable[..., Awaitable[Any]]

SERVICES = web.AppKey("services", Services)
AUTHENTICATOR = web.AppKey("authenticator", Authenticator)
JSON = "application/json"
QUERY_DEFAULTS = {"scope": DEFAULT_SCOPE, "alias": None, "prefix": None}

_field_check: Callable[[type], FieldCheck] = functools.cache(FieldCheck)


class _TooLarge(Rejected):
    _status = 413


class _NamedScope(msgspec.Struct):
    scope: str | None = None


@dataclass(frozen=True)
class Route:
    """One route and the function that serves it.

    The function's parameters are filled by name. It may take `services`, `request`, `permissions`,
    `body` and the query parameters in QUERY_DEFAULTS. The body and the query are validated before
    it runs, and may hold nothing that it does not take.

    The function runs only if the token meets `need`, and covers the scope that the query or the
    body names. A function that goes beyond that scope takes `permissions`, and keeps to them.
    """

    method: str
    path: str
    function: Function
    parameters: dict[str, Any]  # the type of each parameter, by name
    result: Any
    media_type: str
    need: Need

    @property
    def is_open(self) -> bool:
        return self.need is Need.NOTHING

    async def serve(self, request: web.Request) -> web.StreamResponse:
        # An open route ignores its query: the page reads its own, and a probe may add any.
        result = await self.function(**({} if self.is_open else await self._arguments(request)))
        return result if isinstance(result, web.StreamResponse) else reply(result)

    async def _arguments(self, request: web.Request) -> dict[str, object]:
        authorization = request.headers.get("Authorization", "")
        permissions = request.app[AUTHENTICATOR].permissions(authorization)
        permissions.check_need(self.need, f"{self.method} {self.path}")
        self._refuse_extras(request)
        given = {"services": request.app[SERVICES], "request": request, "permissions": permissions}
        arguments: dict[str, object] = {}
        for name, model in self.parameters.items():
            if name in QUERY_DEFAULTS:
                arguments[name] = _query_value(request, name, permissions)
            elif name == "body":
                arguments[name] = await _body(request, model, permissions)
            else:
                arguments[name] = given[name]
        return arguments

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
        self, method: str, path: str, need: Need = Need.ADMIN, *, media_type: str = JSON
    ) -> Callable[[Function], Function]:
        def declare(function: Function) -> Function:
            types = inspect.get_annotations(function)
            result = types.pop("return")
            if "body" in types:
                _field_check(types["body"])  # It raises now for a model that it cannot check.
            _check_confined(path, need, types)
            self.append(Route(method, path, function, types, result, media_type, need))
            return function

        return declare


def reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type=JSON)


def _check_confined(path: str, need: Need, parameters: dict[str, Any]) -> None:
    """Raise unless the router can keep the function to what its caller may see."""
    if need is Need.NOTHING and parameters:
        raise TypeError(f"{path} needs no token, so its function can take nothing")
    body = parameters.get("body")
    has_scope = "scope" in parameters or hasattr(body, "scope") or hasattr(body, "caller")
    if need in (Need.READ, Need.WRITE) and not (has_scope or "permissions" in parameters):
        raise TypeError(f"{path} accepts scoped tokens, so it must take a scope or `permissions`")


def _query_value(request: web.Request, name: str, permissions: Permissions) -> str:
    defaults = QUERY_DEFAULTS | {"scope": permissions.scope or DEFAULT_SCOPE}
    if (value := request.query.get(name, defaults[name])) is None:
        raise Rejected(f"the request names no {name}")
    with as_rejection():
        check_name(name, value)
    if name == "scope":
        permissions.check_scope(value)
    return value


async def _body(request: web.Request, model: type[T], permissions: Permissions) -> T:
    limit = MAX_BODY_BYTES if hasattr(model, "caller") else MAX_OPERATOR_BODY_BYTES
    content = await _read(request, limit)
    if (label := request.headers.get(UPLOAD_HEADER)) is not None:
        store = request.app[SERVICES].store
        content = await uploads.assemble(store, permissions.scope, label, content, limit)
    if (mistake := _field_check(model).mistake_in(content)) is not None:
        raise Rejected(f"the body is not a valid {model.__name__}: {mistake}")
    try:
        body = msgspec.json.decode(content, type=model)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Rejected(f"the body is not a valid {model.__name__}: {error}") from None
    with as_rejection():
        check_request(body)
    return _confined(body, content, permissions)


def _confined(body: T, content: bytes, permissions: Permissions) -> T:
    """Refuse a body that names another scope than the token's. One that names none gets that."""
    if permissions.scope is None:
        return body
    if hasattr(body, "caller"):
        permissions.check_scope(body.caller.scope)
    if hasattr(body, "scope") and not permissions.covers(body.scope):
        if msgspec.json.decode(content, type=_NamedScope).scope is None:
            return msgspec.structs.replace(body, scope=permissions.scope)
        permissions.check_scope(body.scope)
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
