"""Starts what a contender's two processes need to find each other. Each yields its address."""

import contextlib
import re
import sys
import tempfile
from collections.abc import Iterator

from .paths import PEERS_VENV
from .programs import Program, free_port, spawn


@contextlib.contextmanager
def nothing() -> Iterator[str]:
    yield ""


@contextlib.contextmanager
def ctrlplane() -> Iterator[str]:
    with ctrlplane_program() as (url, _):
        yield url


@contextlib.contextmanager
def ctrlplane_program() -> Iterator[tuple[str, Program]]:
    with spawn("ctrlplane", [sys.executable, "-m", "ctrlplane", "serve", "--port", "0"]) as server:
        url = re.compile(r"(http://[\d.]+:\d+)\D")
        yield server.wait_until(lambda: url.search(server.output()), "print its URL")[1], server


@contextlib.contextmanager
def dlslime_ctrl() -> Iterator[str]:
    redis_port = free_port()
    redis_options = ["--bind", "127.0.0.1", "--port", str(redis_port), "--save", ""]
    with spawn("redis", ["redis-server", *redis_options]) as redis:
        redis.wait_listening(redis_port)
        port = free_port()
        command = [
            *(str(PEERS_VENV / "bin" / "dlslime-ctrl"), "server"),
            *("--host", "127.0.0.1", "--port", str(port)),
            *("--redis-url", f"redis://127.0.0.1:{redis_port}"),
        ]
        with spawn("dlslime-ctrl", command) as server:
            server.wait_listening(port)
            yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def shared_file() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/store"
