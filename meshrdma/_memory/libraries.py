"""Tells whose tensor an object is, without importing a library for the purpose."""

import sys


def is_from(library: str, class_name: str, value: object) -> bool:
    """A library that was never imported cannot have made it."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))
