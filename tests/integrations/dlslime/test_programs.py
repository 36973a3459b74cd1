"""The same programs give the same results on DLSlime, with its control plane, and on meshrdma."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.compare.programs import free_port
from tests.support.needs import require
from tests.support.waiting import eventually

ANY_IMPORT = ["discovery", "connections", "messages", "one_sided"]
EXAMPLE = Path(__file__).parents[3] / "examples" / "dlslime_program.py"


def last_line(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


def results(module, url, names):
    return json.loads(last_line(Path(__file__).with_name("programs.py"), module, url, *names))


@contextlib.contextmanager
def server(*command):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(listens, f"{command[0]} listening")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def on_dlslime():
    require(shutil.which("redis-server"), "Redis", "apt-get install redis-server")
    ctrl = [Path(sys.prefix, "bin", "dlslime-ctrl"), "server", "--host", "127.0.0.1"]
    with (
        server("redis-server", "--bind", "127.0.0.1", "--save", "") as redis,
        server(*ctrl, "--redis-url", f"redis://{redis}") as address,
    ):
        return results("dlslime", f"http://{address}", [*ANY_IMPORT, "shapes"])


def test_the_integration_gives_dlslimes_results(on_dlslime, ctrl_url):
    assert results("meshrdma.integrations.dlslime", ctrl_url, on_dlslime) == on_dlslime


def test_meshrdma_itself_gives_dlslimes_results(on_dlslime, ctrl_url):
    assert results("meshrdma", ctrl_url, ANY_IMPORT) == {it: on_dlslime[it] for it in ANY_IMPORT}


def test_the_programs_move_bytes(on_dlslime):
    assert on_dlslime["one_sided"]["ours"][:7] == [0, 0, 8, 9, 10, 11, 0]
    assert on_dlslime["one_sided"]["theirs"][:3] == [9, 10, 2]
    assert on_dlslime["shapes"]["received"][:7] == [0, 0, 8, 9, 10, 11, 0]


def test_the_example():
    assert last_line(EXAMPLE) == "verified 1024 doubled values, which came with immediate 42"
