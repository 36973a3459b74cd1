"""Converts sizes, durations and rates to and from text."""

import re

DEFAULT_SIZES = "8,4K,1M,64M"

_POWERS = {"": 0, "K": 10, "M": 20, "G": 30}
_SIZE = re.compile(r"([0-9]+) *(?:([KMG])(?:I?B)?|B)?")


def parse_sizes(text: str) -> list[int]:
    """Parse a list such as "8,4K,1MiB". K, M and G are powers of 1024."""
    sizes = []
    for word in text.split(","):
        match = _SIZE.fullmatch(word.strip().upper())
        if match is None or not int(match[1]):
            raise ValueError(f"{word!r} is not a size; write a positive one, such as 8, 4K or 64M")
        sizes.append(int(match[1]) << _POWERS[match[2] or ""])
    return sizes


def size_text(size: int) -> str:
    for prefix in "GMK":
        whole, rest = divmod(size, 1 << _POWERS[prefix])
        if whole and not rest:
            return f"{whole} {prefix}iB"
    return f"{size} B"


def duration_text(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def rate_text(bytes_per_second: float) -> str:
    if bytes_per_second < 999.5e6:
        return f"{bytes_per_second / 1e6:.3g} MB/s"
    return f"{bytes_per_second / 1e9:.3g} GB/s"
