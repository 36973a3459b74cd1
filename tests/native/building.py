import os
import platform
import shutil
import subprocess
from pathlib import Path

from tests.support.needs import require

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def require_sanitizers():
    found = shutil.which("clang") and any(_runtime_folder().glob("libclang_rt.fuzzer*"))
    require(found, "clang and its sanitizer runtimes", "apt-get install clang libclang-rt-dev")


def _runtime_folder():
    return Path(subprocess.check_output(["clang", "--print-runtime-dir"], text=True).strip())


def compile_engine(folder, sanitizers):
    """Object files for everything that needs neither Python nor libibverbs."""
    require_sanitizers()
    sources = [
        path
        for path in (ROOT / "csrc").rglob("*.c")
        if path.parent.name not in ("python", "rdma") and not path.name.startswith("module")
    ]
    subprocess.run([*_clang(sanitizers), "-c", *sources], cwd=folder, check=True)
    return sorted(folder.glob("*.o"))


def link_program(name, objects, sanitizers):
    program = objects[0].with_name(name)
    subprocess.run([*_clang(sanitizers), HERE / f"{name}.c", *objects, "-o", program], check=True)
    return program


def run_checked(command, *, timeout, cwd=None, **environment):
    # The sanitizers of older compilers cannot cope with newer kernels' address randomisation.
    command = ["setarch", platform.machine(), "--addr-no-randomize", *map(str, command)]
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-12000:]
    return done.stdout


def _clang(sanitizers):
    flags = "-std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -fno-sanitize-recover=all"
    return ["clang", *flags.split(), f"-I{ROOT / 'csrc'}", f"-fsanitize={sanitizers}"]
