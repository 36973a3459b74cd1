"""Lists everything that programs may rely on, one fact a line.

That is the public names, the commands' flags, the HTTP routes and the fields of their JSON. The
names of the classes behind that JSON are internal.

`python -m tests.release.surface` adds the new facts to the frozen listing. It never removes one.
"""

import inspect
from pathlib import Path

import msgspec
import typer.main

import ctrlplane
import meshrdma
from ctrlplane._cli import main as ctrlplane_cli
from ctrlplane._server.http import openapi
from ctrlplane._server.http.routes import ROUTES
from meshrdma._cli import main as meshrdma_cli
from scripts.api_reference import attributes_of

LISTING = Path(__file__).with_name("frozen") / "api.txt"

# Only agents call these routes, so their bodies are internal.
_AGENTS_ROUTES = {
    f"/v1/{name}"
    for name in ("heartbeat", "jobs/finish", "join", "leave", "record", "update", "announcements")
} | {"/v1/part"}
_PAGE_ROUTE = "/v1/dashboard"  # Only the status page calls it.
_PROTOCOLS = {"__await__", "__enter__", "__getitem__", "__iter__", "__len__"}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def frozen():
    return set(LISTING.read_text().splitlines())


def current():
    facts = {*_routes(), *_command("meshrdma", meshrdma_cli), *_command("ctrlplane", ctrlplane_cli)}
    for module in (meshrdma, meshrdma.weights, ctrlplane):
        for name in module.__all__:
            facts.update(_member(f"{module.__name__}.{name}", getattr(module, name)))
    return facts


def _member(name, value):
    yield name
    if inspect.isclass(value):
        yield from _class(name, value)
    elif inspect.isfunction(value) or getattr(value, "__text_signature__", None):
        yield from _function(name, value)


def _class(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
        return
    for attribute in {*attributes_of(kind), *vars(kind).get("__annotations__", ())}:
        is_generated = attribute.startswith("n_")  # by a struct sequence
        if attribute in _PROTOCOLS or not (attribute.startswith("_") or is_generated):
            yield from _member(f"{name}.{attribute}", getattr(kind, attribute, None))
    if kind is ctrlplane.Client:
        yield from _function(name, kind.__init__)


def _function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        place = f" at {position}" if parameter.kind in _POSITIONAL else ""
        yield f"{name} takes {parameter.name}{default}{place}"


def _command(name, source):
    command = typer.main.get_command(source.app) if inspect.ismodule(source) else source
    yield f"$ {name}"
    for parameter in command.params:
        yield from (f"$ {name} {option}" for option in parameter.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


def _routes():
    description = msgspec.to_builtins(openapi.describe(ROUTES))
    schemas = description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            route = f"HTTP {method.upper()} {path}"
            yield route
            if path not in _AGENTS_ROUTES and path != _PAGE_ROUTE:
                yield from _fields(f"{route} takes ", operation.get("requestBody"), schemas)
                yield from _fields(f"{route} gives ", operation["responses"]["200"], schemas)


def _fields(prefix, node, schemas):
    """Yield the dotted path of every JSON field under a part of the OpenAPI document."""
    if isinstance(node, list):
        for each in node:
            yield from _fields(prefix, each, schemas)
    elif isinstance(node, dict) and "$ref" in node:
        yield from _fields(prefix, schemas[node["$ref"].rpartition("/")[2]], schemas)
    elif isinstance(node, dict):
        if " takes " in prefix and "properties" in node:
            yield f"{prefix}({', '.join(sorted(node.get('required', ())))}) at least"
        for name, inner in node.get("properties", {}).items():
            yield prefix + name
            yield from _fields(f"{prefix}{name}.", inner, schemas)
        yield from _fields(prefix, [it for key, it in node.items() if key != "properties"], schemas)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{fact}\n" for fact in sorted(frozen() | current())))
