"""Lists everything that programs may rely on, one fact a line.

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

LISTING = Path(__file__).with_name("frozen") / "api.txt"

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
    elif inspect.isfunction(value):
        yield from _function(name, value)


def _class(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
        return
    for attribute in {*vars(kind), *vars(kind).get("__annotations__", ())}:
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
    for path, methods in description["paths"].items():
        yield from (f"HTTP {method.upper()} {path}" for method in methods)
    for name, schema in description["components"]["schemas"].items():
        yield f"JSON {name} requires ({', '.join(sorted(schema.get('required', ())))})"
        yield from (f"JSON {name}.{field}" for field in schema.get("properties", ()))


if __name__ == "__main__":
    LISTING.write_text("".join(f"{fact}\n" for fact in sorted(frozen() | current())))
