"""Starts what a contender's two processes need to find each other. Each yields its address."""

import contextlib
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .hosts import HERE, Host
from .paths import PEERS_VENV
from .programs import Program, free_port, spawn


@dataclass(frozen=True)
class Site:
    """Where an entry's target runs, and with what. Its service must match it."""

    name: str
    python: str = sys.executable
    env: Mapping[str, str] = field(default_factory=dict)
    host: Host = HERE


@contextlib.contextmanager
def nothing(site: Site) -> Iterator[str]:
    yield ""


@contextlib.contextmanager
def ctrlplane(site: Site) -> Iterator[str]:
    with ctrlplane_program(site) as (url, _):
        yield url


@contextlib.contextmanager
def ctrlplane_program(site: Site) -> Iterator[tuple[str, Program]]:
    serve = [site.python, "-m", "ctrlplane", "serve", "--host", site.host.address, "--port", "0"]
    with spawn(f"{site.name}-ctrlplane", site.host.command(*serve), env=site.env) as server:
        url = re.compile(r"(https?://[\d.]+:\d+)\D")
        yield server.wait_until(lambda: url.search(server.output()), "print its URL")[1], server


@contextlib.contextmanager
def dlslime_ctrl(site: Site) -> Iterator[str]:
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
def shared_file(site: Site) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/store"
