"""`import meshrdma` loads no heavy library, and exports one family of errors."""

import subprocess
import sys

import meshrdma
from tests.support.waiting import DEADLINE

PROGRAM = """
import sys
import meshrdma

print(sorted({"torch", "aiohttp"} & sys.modules.keys()))
with meshrdma.start_peer_agent(sys.argv[1], scope=sys.argv[2]) as agent:
    agent.register_tensor("data", bytearray(8))
print(sorted({"torch", "aiohttp"} & sys.modules.keys()))
"""


def test_neither_importing_nor_running_an_agent_loads_torch_or_aiohttp(mesh):
    command = [sys.executable, "-c", PROGRAM, mesh.url, mesh.scope]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[]\n[]\n", "")


def test_every_exported_error_is_a_mesh_error():
    exported = [getattr(meshrdma, name) for name in meshrdma.__all__]
    errors = [each for each in exported if isinstance(each, type) and issubclass(each, Exception)]
    assert meshrdma.StaleRegion in errors
    assert all(issubclass(error, meshrdma.MeshError) for error in errors)
    assert issubclass(meshrdma.MeshError, RuntimeError)
