"""Checks that the includes in csrc/ follow the design. Prints each violation, and fails if any.

Usage: python scripts/check_c_layers.py [CSRC]

A module is a header together with the .c file of the same name. Modules must not include each
other in a circle, except inside link/, whose files are one state machine under one lock.
"""

import graphlib
import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Folder(NamedTuple):
    job: str
    may_include: str  # the other folders, separated by spaces


FOLDERS = {
    "base": Folder("lists, errors, system calls and processor workarounds", ""),
    "cuda": Folder("the CUDA driver, copies and events", "base"),
    "tls": Folder("TLS on a socket, through OpenSSL", "base"),
    "memory": Folder("registered regions, ours and the peers'", "base cuda"),
    "plan": Folder("the descriptors of one transfer", "base memory"),
    "progress": Folder("progress threads and the event queue", "base"),
    "link": Folder("peers, links, lanes and transfers", "base cuda tls memory plan progress"),
    "engine": Folder(
        "entry points, the monitor thread and the inbox", "base cuda tls memory plan progress link"
    ),
    "bytestream": Folder("reads and writes over a byte pipe", "base cuda memory plan link"),
    "transports/*": Folder("one transport each", "base cuda tls memory plan link bytestream"),
    "python": Folder("the module meshrdma._core", "base cuda tls memory plan progress link engine"),
}
MAY_HAVE_CIRCLES = "link/"
# A transport's files named module*.[ch] are its Python binding, and may include this header too.
BINDING_API = "python/api.h"

_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


def violations(csrc: Path) -> list[str]:
    includes = {
        path.relative_to(csrc).as_posix(): _INCLUDE.findall(path.read_text())
        for path in sorted(csrc.rglob("*.[ch]"))
    }
    if not includes:
        return [f"{csrc} holds no C files"]
    found = [
        f"{file}: {problem}"
        for file, headers in includes.items()
        for problem in _problems(csrc, file, headers)
    ]
    return [*found, *_circles(includes)]


def _problems(csrc: Path, file: str, headers: list[str]) -> Iterator[str]:
    folder, name = posixpath.split(file)
    is_transport = posixpath.dirname(folder) == "transports"
    rule = FOLDERS.get("transports/*" if is_transport else folder)
    if rule is None:
        yield f"its folder is not in the table of {Path(__file__).name}"
        return
    allowed = [folder, *rule.may_include.split()]
    is_binding = folder == "python" or (is_transport and name.startswith("module"))
    for header in headers:
        if header in ("Python.h", "structmember.h", BINDING_API):
            if not is_binding:
                yield f"only python/ and a transport's module*.[ch] may include {header}"
        elif header.startswith(("infiniband/", "rdma/")):
            if folder != "transports/rdma":
                yield f"only transports/rdma/ may include {header}"
        elif (csrc / folder / header).is_file():
            yield f"{header} must be included by its path from csrc/"
        elif (csrc / header).is_file() and posixpath.dirname(header) not in allowed:
            yield f"{folder}/ ({rule.job}) may not include {header}, only {', '.join(allowed)}"


def _circles(includes: dict[str, list[str]]) -> Iterator[str]:
    def module(file: str) -> str:
        return MAY_HAVE_CIRCLES if file.startswith(MAY_HAVE_CIRCLES) else file[: -len(".c")]

    users: dict[str, set[str]] = {module(file): set() for file in includes}
    for file, headers in includes.items():
        for header in headers:
            if header in includes and module(header) != module(file):
                users[module(header)].add(module(file))
    while True:
        try:
            graphlib.TopologicalSorter(users).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1]
            yield f"these modules include each other in a circle: {' -> '.join(circle)}"
            users[circle[1]].remove(circle[0])  # Break this circle, to find the next.
        else:
            return


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent / "csrc"
    sys.exit("\n".join(violations(root)) or None)
