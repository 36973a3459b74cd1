"""Tells a shortage of threads, descriptors or memory, which may pass, from other failures."""

import contextlib
import errno
from collections.abc import Iterator

from meshrdma._errors import OutOfResources

_MEMORY = "check `ulimit -v` and the free memory"
_REMEDIES = {
    errno.EMFILE: "check `ulimit -n`",
    errno.ENFILE: "check the sysctl fs.file-max",
    errno.ENOMEM: _MEMORY,
    errno.ENOBUFS: _MEMORY,
}


def shortage_behind(error: BaseException | None) -> OutOfResources | None:
    """Return the shortage that is, or that led to, `error`, if there is one."""
    while error is not None:
        if isinstance(error, OutOfResources):
            return OutOfResources(str(error))
        if isinstance(error, MemoryError):
            return OutOfResources(f"the process is out of memory; {_MEMORY}")
        if isinstance(error, OSError) and error.errno in _REMEDIES:
            return OutOfResources(f"{error}; {_REMEDIES[error.errno]}")
        error = error.__cause__
    return None


@contextlib.contextmanager
def naming_shortages() -> Iterator[None]:
    """Raise OutOfResources in place of any error that a shortage has caused."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfResources) or (shortage := shortage_behind(error)) is None:
            raise
        raise shortage from error
