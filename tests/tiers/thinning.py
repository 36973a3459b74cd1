"""Shortens a suite that a slow tier repeats."""

import collections
import zlib


def one_case_each(items):
    """Keep one case of each test on each transport, whose modes are among its cases.

    The choice depends only on the test's name and transport, so adding a test changes no other's.
    """
    groups = collections.defaultdict(list)
    for item in items:
        mode = item.callspec.params.get("mode") if hasattr(item, "callspec") else None
        transport = str(mode).partition("-")[0]
        groups[f"{item.path.name} {item.originalname} {transport}"].append(item)
    return [cases[zlib.crc32(key.encode()) % len(cases)] for key, cases in groups.items()]
