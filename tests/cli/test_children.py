"""The helper for child processes that the commands, the benchmarks and the tests share."""

import contextlib
import os
import time

import psutil
import pytest

from meshrdma._cli import children
from meshrdma._cli.children import Child
from meshrdma._cli.errors import CommandFailed
from tests.support.waiting import eventually


def test_an_error_comes_back_with_its_traceback():
    with Child("parser", contextlib.nullcontext, "x") as child:
        assert child.call(str.upper) == "X"
        with pytest.raises(CommandFailed, match="parser: ValueError: invalid literal") as caught:
            child.call(int)
    assert "Traceback" in caught.value.__notes__[0]


def test_an_early_exit_is_an_error():
    with Child("quitter", contextlib.nullcontext, 3) as child:
        for _ in range(2):
            with pytest.raises(children.ChildDied, match="quitter exited early, with status 3"):
                child.call(os._exit)


def test_a_silent_child_is_an_error_and_is_ended():
    child = Child("sleeper", contextlib.nullcontext, 60)
    child.begin(time.sleep)
    with pytest.raises(CommandFailed, match="sleeper did not answer"), child:
        children.gather([child], timeout=0.1)
    eventually(lambda: not psutil.pid_exists(child.pid), "its end")
