"""The ways in which verl loads the engine, each in a new interpreter, and verl's manager on Ray."""

import os
import subprocess
import sys

import pytest

from tests.native.building import ROOT


def _python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_plug_in_waits_for_verls_engines_and_cannot_break_them():
    program = """
import sys, pytest, verl
assert "meshrdma.integrations.verl" in sys.modules
assert "verl.checkpoint_engine" not in sys.modules
sys.modules["meshrdma.integrations.verl._packing"] = None  # Importing it now fails.
from verl.checkpoint_engine import CheckpointEngineRegistry
CheckpointEngineRegistry.get("naive")
with pytest.raises(ValueError, match="failed to import: .*meshrdma.integrations.verl"):
    CheckpointEngineRegistry.get("meshrdma")
"""
    _python("-c", program)


def test_custom_backend_module_works_without_plug_ins():
    program = """
import pytest
from verl.checkpoint_engine import CheckpointEngineManager
from verl.workers.config import CheckpointEngineConfig as Config
with pytest.raises(ValueError, match="not registered"):
    CheckpointEngineManager(Config(backend="meshrdma"), None, [])
config = Config(backend="meshrdma", custom_backend_module="meshrdma.integrations.verl")
print(CheckpointEngineManager(config, None, []).backend_cls.__name__)
"""
    assert _python("-c", program, VERL_USE_EXTERNAL_PLUGINS="none") == "MeshCheckpointEngine\n"


@pytest.mark.timeout(300)
def test_the_example_syncs_through_verls_manager_and_workers():
    output = _python(ROOT / "examples/verl_sync.py")
    assert output.count("both rollout workers have the trainer's weights") == 3
