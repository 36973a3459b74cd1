"""The machine's floors: how long the bare system calls take, measured by programs in C.

Each function repeats one operation for about `seconds` and checks the bytes that arrived. With
`pieces`, an operation moves that many shuffled, non-adjacent pieces of `size` bytes each.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

_SOURCE = Path(__file__).resolve().with_suffix(".c")
_BUILD = _SOURCE.parent.parent / "build"
_SECONDS = 0.4


class Timing(NamedTuple):
    """The duration of one operation, in seconds."""

    p50: float
    p99: float


def tcp_round_trip(*, computing: float = 0, seconds: float = _SECONDS) -> Timing:
    """Eight bytes each way between two processes that poll a loopback connection.

    Before each, the initiator runs a busy loop for `computing` seconds.
    """
    return _measure("tcp-round-trip", seconds, 1, 8, huge_pages=True, computing=computing)


def tcp_stream(size: int, *, seconds: float = _SECONDS) -> Timing:
    """One buffer's worth of an unbroken loopback stream, between buffers of `size` bytes."""
    return _measure("tcp-stream", seconds, 1, size, huge_pages=True)


def tls_stream(
    size: int,
    receiver_namespace: str,
    sender_namespace: str,
    sender_address: str,
    *,
    read_buffer: int = 0,
    write_buffer: int = 0,
    seconds: float = _SECONDS,
) -> Timing:
    """One buffer's worth of an unbroken TLS stream between network namespaces, given by path."""
    program = built(_SOURCE.with_name("tls_stream.c"), "-lssl", "-lcrypto")
    ends = receiver_namespace, sender_namespace, sender_address
    return _run(program, seconds, size, read_buffer, write_buffer, *ends, seconds=seconds)


def process_vm_readv(
    size: int, *, pieces: int = 1, huge_pages: bool = True, seconds: float = _SECONDS
) -> Timing:
    """A read from another process's memory."""
    return _measure("process-vm-readv", seconds, pieces, size, huge_pages=huge_pages)


def memcpy(
    size: int, *, pieces: int = 1, huge_pages: bool = True, seconds: float = _SECONDS
) -> Timing:
    """A copy by one thread. Each sample includes a clock reading, which swamps tiny copies."""
    return _measure("memcpy", seconds, pieces, size, huge_pages=huge_pages)


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "cc"))


def has_openssl_headers() -> bool:
    if not shutil.which(compiler()[0]):
        return False
    probe = [*compiler(), "-E", "-include", "openssl/ssl.h", "-x", "c", os.devnull]
    return subprocess.run(probe, capture_output=True, timeout=30, check=False).returncode == 0


def built(source: Path, *libraries: str) -> Path:
    """The program made from one C file, compiled again if that or a header beside it is newer."""
    program = _BUILD / source.stem
    changed = max(file.stat().st_mtime for file in (source, *source.parent.glob("*.h")))
    if not program.exists() or program.stat().st_mtime < changed:
        _BUILD.mkdir(exist_ok=True)
        # Renamed into place, so that a benchmark running beside this one never sees half a file.
        with tempfile.TemporaryDirectory(dir=_BUILD) as scratch:
            fresh = Path(scratch) / program.name
            flags = ["-std=c11", "-O2", "-Wall", "-Wextra", "-pthread"]
            command = [*compiler(), *flags, str(source), "-o", str(fresh), *libraries]
            subprocess.run(command, check=True, timeout=120)
            fresh.replace(program)
    return program


def _measure(
    kind: str, seconds: float, pieces: int, size: int, *, huge_pages: bool, computing: float = 0
) -> Timing:
    pages = "huge" if huge_pages else "small"
    return _run(built(_SOURCE), kind, seconds, pieces, size, pages, computing, seconds=seconds)


def _run(*command: object, seconds: float) -> Timing:
    done = subprocess.run(
        [*map(str, command)], stdout=subprocess.PIPE, check=True, timeout=seconds + 90
    )
    p50, p99 = done.stdout.split()
    return Timing(float(p50), float(p99))
