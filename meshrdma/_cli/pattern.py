"""The bytes with which the commands check a transfer."""

import numpy as np
from numpy.typing import NDArray


def pattern(seed: int, size: int) -> NDArray[np.uint8]:
    """Return bytes that are the same on every host, and a prefix of any longer pattern."""
    words = np.random.PCG64(seed).random_raw(-(-size // 8))
    return words.astype("<u8", copy=False).view(np.uint8)[:size]
