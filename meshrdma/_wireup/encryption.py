"""Decides which links are encrypted, and whether this host can encrypt."""

import functools
import os

from meshrdma import _core
from meshrdma._errors import TransportUnavailable

CANNOT_ENCRYPT = "the host cannot encrypt"


def is_needed(ours: bool | None, theirs: bool | None, *, stays_on_host: bool) -> bool:
    """Combine the two ends' `encrypt` settings. One end can turn encryption on, but not off."""
    return bool(ours or theirs) or not (stays_on_host or (ours is False and theirs is False))


def load_library() -> str:
    """Return the version of OpenSSL, or raise TransportUnavailable with the remedy."""
    try:
        return _load(os.environ.get("MESHRDMA_LIBSSL") or None)
    except TransportUnavailable as error:
        raise TransportUnavailable(
            f"{CANNOT_ENCRYPT} ({error}); install OpenSSL 3 (libssl3 or openssl-libs), or "
            "give its path in MESHRDMA_LIBSSL, or on a network that you trust set "
            "MESHRDMA_ENCRYPT=0 at both ends"
        ) from None


_load = functools.cache(_core.load_tls)
