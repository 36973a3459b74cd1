"""Importing this gives verl the checkpoint engine "meshrdma".

verl imports it as a plug-in in every process, and also as a `custom_backend_module`. Its checkpoint
engines take seconds to import, so ours is registered only once something else has imported them.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ENGINES = "verl.checkpoint_engine"
_OURS = f"{__name__}._engine"


class _RegisterOnImport:
    """An import finder that adds our engine after verl's own."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _ENGINES:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _RegisterOnImport))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _ENGINES:
                _register(module)

        loader.exec_module = execute_and_register
        return spec


def _register(engines: ModuleType) -> None:
    try:
        importlib.import_module(_OURS)
    except Exception as error:  # noqa: BLE001 - a job that uses another backend must not fail
        # verl shows this to whoever asks for a backend that it lacks. Older releases cannot.
        if record := getattr(engines.CheckpointEngineRegistry, "record_import_error", None):
            record(_OURS, error)
        else:
            warnings.warn(f"verl cannot use meshrdma: {error!r}", stacklevel=1)


if _ENGINES in sys.modules:
    importlib.import_module(_OURS)
else:
    sys.meta_path.insert(0, _RegisterOnImport())
