"""Generates the OpenAPI document from the routes' types and docstrings."""

import inspect
from collections.abc import Sequence
from typing import Any

import msgspec

from ctrlplane._schema.limits import MAX_NAME_BYTES
from ctrlplane._schema.protocol import API_VERSION, Failure, WatchLine
from ctrlplane._server.http.routing import JSON, QUERY_DEFAULTS, Route

_DESCRIPTION = (
    "A field that a request body's schema does not list is refused with status 400, at any depth. "
    "So is a query parameter that an operation does not list, unless it needs no token. "
    "With a scoped token, the scope defaults to the token's."
)
_ERROR_MEANINGS = {
    "400": "rejected: malformed, over a limit, or with an unknown field or query parameter",
    "401": "unauthorized: the token is missing or wrong",
    "403": "forbidden: the token is for another scope, or is read-only",
    "404": "not_found: no agent has that alias",
    "409": "alias_taken, replaced or conflict; or unavailable, if a part of the body is lost",
    "410": "lease_lost: the server does not know the caller",
    "413": "rejected: the body is too large",
    "503": "unavailable: try again, or try another replica",
}


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    bodies = [route.parameters["body"] for route in routes if "body" in route.parameters]
    models = [Failure, WatchLine, *bodies]
    models += [route.result for route in routes if route.media_type == JSON]
    references, schemas = msgspec.json.schema_components(
        models, ref_template="#/components/schemas/{name}"
    )
    for name in msgspec.json.schema_components(bodies)[1]:
        schemas[name]["additionalProperties"] = False
    schema_of = dict(zip(models, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schema_of)
    return {
        "openapi": "3.1.0",
        "info": {"title": "ctrlplane", "version": API_VERSION, "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schema_of: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    def content(model: Any) -> dict[str, Any]:
        return {"content": {JSON: {"schema": schema_of[model]}}}

    success = content(route.result) if route.media_type == JSON else {}
    responses = {"200": {"description": "done", "content": {route.media_type: {}}, **success}}
    operation: dict[str, Any] = {
        "operationId": route.function.__name__,
        "description": f"{inspect.getdoc(route.function)} {route.need.value}",
        "parameters": [_parameter(name) for name in route.parameters if name in QUERY_DEFAULTS],
        "responses": responses,
    }
    if "body" in route.parameters:
        operation["requestBody"] = {"required": True, **content(route.parameters["body"])}
    if not route.is_open:
        # The empty entry is for a server without a token.
        operation["security"] = [{"token": []}, {}]
        for status, meaning in _ERROR_MEANINGS.items():
            responses[status] = {"description": meaning, **content(Failure)}
    return operation


def _parameter(name: str) -> dict[str, Any]:
    schema = {"type": "string", "minLength": 1, "maxLength": MAX_NAME_BYTES}
    default = QUERY_DEFAULTS[name]
    return {
        "name": name,
        "in": "query",
        "required": default is None,
        "schema": schema if default is None else {**schema, "default": default},
    }
