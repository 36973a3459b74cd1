"""csrc/base/page_locks.c counts the locks on pages, which the kernel does not."""

import ctypes
import errno
import mmap
import random
from pathlib import Path

import pytest

from meshrdma import _core
from tests.support.pages import map_anew

PAGE, PAGES = mmap.PAGESIZE, 12

engine = ctypes.CDLL(str(Path(_core.__file__).with_name("libmeshrdma_engine.so")))
libc = ctypes.CDLL(None)
engine.mesh_pages_lock.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p]
engine.mesh_pages_lock.restype = engine.mesh_pages_are_locked.restype = ctypes.c_bool
for function in (engine.mesh_pages_unlock, engine.mesh_pages_are_locked, libc.mlock, libc.munmap):
    function.argtypes = [ctypes.c_void_p, ctypes.c_uint64]


def mapped(flags=mmap.MAP_PRIVATE):
    memory = mmap.mmap(-1, PAGES * PAGE, flags)
    return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))


def refusing(memory, advice=mmap.MADV_DONTNEED):
    """Return the pages for which the kernel refuses the advice."""
    pages = set()
    for page in range(PAGES):
        try:
            memory.madvise(advice, page * PAGE, PAGE)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            pages.add(page)
    return pages


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (mmap.MAP_PRIVATE, mmap.MADV_DONTNEED),
        (mmap.MAP_PRIVATE, mmap.MADV_FREE),
        (mmap.MAP_SHARED, mmap.MADV_REMOVE),
    ],
)
def test_a_page_is_kept_for_exactly_as_long_as_some_range_touches_it(flags, advice):
    (memory, base), choices, held = mapped(flags), random.Random(0), []
    for step in range(300):
        if held and (step > 280 or choices.random() < len(held) / 6):
            start, end = held.pop(choices.randrange(len(held)))
            engine.mesh_pages_unlock(base + start, end - start)
        elif step <= 280:
            start, end = sorted(choices.sample(range(0, PAGES * PAGE + 1, PAGE // 2), 2))
            assert engine.mesh_pages_lock(base + start, end - start, None)
            held.append((start, end))
        touched = {page for start, end in held for page in range(start // PAGE, -(-end // PAGE))}
        assert refusing(memory, advice) == touched


def test_the_programs_own_lock_stays():
    memory, base = mapped()
    assert libc.mlock(base, PAGE) == 0
    assert engine.mesh_pages_lock(base, PAGE, None)
    engine.mesh_pages_unlock(base, PAGE)
    assert refusing(memory) == {0}


def test_a_failure_leaves_only_the_earlier_locks():
    memory, base = mapped()
    assert engine.mesh_pages_lock(base + PAGE, PAGE, None)
    assert libc.munmap(base + 5 * PAGE, PAGE) == 0
    assert not engine.mesh_pages_lock(base, PAGES * PAGE, None)
    memory.madvise(mmap.MADV_DONTNEED, 0, PAGE)
    memory.madvise(mmap.MADV_DONTNEED, 2 * PAGE, 3 * PAGE)
    with pytest.raises(OSError, match="Invalid argument"):
        memory.madvise(mmap.MADV_DONTNEED, PAGE, PAGE)
    engine.mesh_pages_unlock(base + PAGE, PAGE)
    memory.close()


@pytest.mark.parametrize("page", [0, PAGES - 1])
def test_an_end_that_has_been_mapped_anew_is_noticed(page):
    memory, base = mapped()
    assert engine.mesh_pages_lock(base, len(memory), None)
    assert engine.mesh_pages_are_locked(base, len(memory))
    map_anew(base + page * PAGE, PAGE)
    assert not engine.mesh_pages_are_locked(base, len(memory))
    assert not engine.mesh_pages_lock(base + page * PAGE, PAGE, None)
    engine.mesh_pages_unlock(base, len(memory))


@pytest.mark.parametrize("replace", [map_anew, libc.munmap], ids=["mmap", "munmap"])
def test_an_audit_finds_inner_pages_that_have_been_replaced(replace):
    for _ in range(2):  # The second loss leaves the kernel with the same total as the first did.
        memory, base = mapped()
        for start, pages in [(0, 4), (4, 8)]:
            assert engine.mesh_pages_lock(base + start * PAGE, pages * PAGE, None)
        replace(base + 6 * PAGE, 2 * PAGE)
        _core.audit_page_locks()
        assert engine.mesh_pages_are_locked(base, 4 * PAGE)
        assert not engine.mesh_pages_are_locked(base + 4 * PAGE, 8 * PAGE)
        if replace is not map_anew:
            map_anew(base + 6 * PAGE, 2 * PAGE)
        assert not engine.mesh_pages_lock(base + 7 * PAGE, PAGE, None)

        engine.mesh_pages_unlock(base + 4 * PAGE, 8 * PAGE)
        assert engine.mesh_pages_lock(base + 7 * PAGE, PAGE, None)
        assert engine.mesh_pages_are_locked(base + 7 * PAGE, PAGE)
        assert refusing(memory) == {0, 1, 2, 3, 7}
        engine.mesh_pages_unlock(base + 7 * PAGE, PAGE)
        engine.mesh_pages_unlock(base, 4 * PAGE)
