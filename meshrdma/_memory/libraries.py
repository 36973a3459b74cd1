"""Tells which library an object comes from, without importing that library."""

import sys


def is_from(library: str, class_name: str, value: object) -> bool:
    """Test for an instance of `library.class_name`. A library that is not imported has none."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))
