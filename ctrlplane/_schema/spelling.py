"""Finds the names that are nearest to a misspelt one, for an error message."""

import difflib
import itertools
import string
from collections.abc import Callable, Collection, Iterator

_SCANNED = 1000
_COMPARED = 8
_SUGGESTED = 3
_LENGTH = 96  # Only this much of the end of a name counts, which bounds the work for long ones.
_LEAST_LIKENESS = 0.6
_NEAR_THE_BEST = 0.03
_LETTERS = string.ascii_lowercase + string.digits + "-_./"


def did_you_mean(
    name: str,
    known: Collection[str],
    *,
    is_shown: Callable[[str], object] = lambda name: True,
    scan_all: bool = False,
) -> str:
    """Return "; did you mean 'x'?" with up to three of the known names, or "" if none is near.

    It takes a few milliseconds however many names a dict or a set has, so an event loop may call
    it. For that it scans only the first thousand, unless `scan_all` is set, and finds the others
    only if they are one keystroke away. Another thread may change `known` meanwhile.
    """

    def is_candidate(other: str) -> bool:
        return other in known and other != name and bool(is_shown(other))

    nearest = list(dict.fromkeys(filter(is_candidate, _slips(name)))) or _most_alike(
        name, list(itertools.islice(known, None if scan_all else _SCANNED)), is_candidate
    )
    return f"; did you mean {' or '.join(map(repr, nearest[:_SUGGESTED]))}?" if nearest else ""


def _most_alike(name: str, names: list[str], is_candidate: Callable[[str], bool]) -> list[str]:
    """Compare with difflib, which is slow, only the names that share the most pairs of letters."""
    typed = _folded(name)
    pairs = list({typed[i : i + 2]: None for i in range(len(typed))})
    pairs = pairs[:: len(pairs) // 16 + 1]

    def rough_distance(other: str) -> int:
        other = _folded(other)
        return abs(len(other) - len(typed)) - 2 * sum(map(other.__contains__, pairs))

    likeness = {
        other: difflib.SequenceMatcher(None, typed, _folded(other)).ratio()
        for other in itertools.islice(
            filter(is_candidate, sorted(names, key=rough_distance)), _COMPARED
        )
    }
    least = max(_LEAST_LIKENESS, max(likeness.values(), default=0) - _NEAR_THE_BEST)
    return sorted((it for it in likeness if likeness[it] >= least), key=lambda it: -likeness[it])


def _folded(name: str) -> str:
    return name[-_LENGTH:].casefold()


def _slips(name: str) -> Iterator[str]:
    """Yield the names that are one keystroke away, with the likelier kinds of slip first."""
    cuts = [(name[:i], name[i:]) for i in range(max(len(name) - _LENGTH, 0), len(name) + 1)]
    yield from (head + tail[1::-1] + tail[2:] for head, tail in cuts)
    yield from (head + tail[:1].swapcase() + tail[1:] for head, tail in cuts)
    yield from (head + tail[1:] for head, tail in cuts)
    for skipped in (0, 1):
        yield from (head + it + tail[skipped:] for head, tail in cuts for it in _LETTERS)
