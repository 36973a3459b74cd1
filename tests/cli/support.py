"""Runs commands as a user would."""

import contextlib
import json
import subprocess
import sys

TIMEOUT = 90
MESHRDMA = (sys.executable, "-m", "meshrdma")


def run(*command, timeout=TIMEOUT):
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def output_of(*arguments):
    done = run(*MESHRDMA, *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def report_of(*arguments):
    return json.loads(output_of(*arguments, "--json"))


def error_of(*arguments):
    """Return the one line that a failing command prints."""
    done = run(*MESHRDMA, *arguments)
    assert done.returncode == 1, done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("meshrdma: ")
    return line


@contextlib.contextmanager
def running(*arguments):
    pipe = subprocess.PIPE
    with subprocess.Popen([*MESHRDMA, *arguments], stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def flags_for(mesh):
    """Return the flags that point a command at the mesh's control plane and scope."""
    return "--url", mesh.url, "--scope", mesh.scope
