"""Builds the libraries that wrap libibverbs."""

import hashlib
import os
import subprocess
from pathlib import Path

from tests import lab


def library(name):
    """Return the path of NAME.c's library. It is cached, so the guest finds the host's build."""
    source = Path(__file__).with_name(f"{name}.c")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    built = lab.cache_folder() / f"{name}-{digest}.so"
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        options = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["cc", *options, source, "-o", partial, "-ldl"], check=True, timeout=300)
        partial.rename(built)
    return built
