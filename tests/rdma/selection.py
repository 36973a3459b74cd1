"""A pytest plugin that keeps this folder's tests, and elsewhere those with the id "rdma".

`-k rdma` would not do: it also matches the names of folders and functions.
"""

from pathlib import Path

from tests.cuda import driver
from tests.support.needs import IS_THOROUGH
from tests.support.thinning import thinned

_HERE = Path(__file__).parent
# Mostly Python or waiting, and so minutes under emulation.
_SLOW = {"control_plane", "doctor", "exit", "freeze", "leaks", "weights"}
_NEVER_THINNED = ("conformance",) if driver.KIND is None else ()
if driver.KIND is not None:
    _SLOW |= {"departures", "progress", "stand_in", "streams"}
    _SLOW |= {"concurrency", "messaging", "remote_tensors", "transfer"}


def pytest_collection_modifyitems(config, items):
    wanted = list(filter(_is_wanted, items))
    whole = [item for item in wanted if item.path.parent.name in _NEVER_THINNED]
    kept = {*whole, *thinned(wanted)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _is_wanted(item):
    if item.path.stem.removeprefix("test_") in _SLOW and not IS_THOROUGH:
        return False
    ids = item.callspec.id.split("-") if hasattr(item, "callspec") else []
    return "rdma" in ids or item.path.is_relative_to(_HERE)
