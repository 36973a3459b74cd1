"""Arithmetic on shapes and strides."""

import itertools
import operator
from collections.abc import Sequence


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[::-1], operator.mul, initial=itemsize))[-2::-1]
