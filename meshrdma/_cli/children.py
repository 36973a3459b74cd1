"""Runs functions in child processes, and turns a child's death or silence into an error.

The commands, the benchmarks and the tests all call their children through this module.
"""

import abc
import contextlib
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from meshrdma._cli.errors import CommandFailed

DEADLINE = 120.0  # the default limit, in seconds, for one call
_EXIT_SECONDS = 5.0

# Children fork from a clean server that has done the slow imports once.
_context = multiprocessing.get_context("forkserver")


class ChildDied(CommandFailed, ConnectionError):
    """A child ended while its parent still needed it."""


def preload(*modules: str) -> None:
    """Name the modules that children will need. This has no effect after the first child starts."""
    _context.set_forkserver_preload(list(modules))


class BaseChild(abc.ABC):
    """The parent's end of the pipe to a child that holds one value and runs functions on it.

    A request is `(function, args)`, and its reply is `(result, None)` or `(None, (summary,
    trace))`. Both are pickled, so the child must be able to import the function. A subclass starts
    the child.
    """

    def __init__(self, name: str, pipe: Connection) -> None:
        self.name = name
        self.pipe = pipe  # Closing it tells the child to finish.

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run `function(value, *args)` in the child, and return its result."""
        return call_all([self], function, *args)[0]

    def begin(self, function: Callable[..., Any], *args: Any) -> None:
        """Start a call, which `gather` finishes."""
        try:
            self.pipe.send((function, args))
        except ConnectionError as error:
            self._result()  # This raises the child's own error, if it sent one before it ended.
            raise self._death() from error

    def _result(self) -> Any:
        try:
            result, failure = self.pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise self._death() from error
        if failure is None:
            return result
        summary, trace = failure
        failed = CommandFailed(f"{self.name}: {summary}")
        failed.add_note(trace)
        raise failed

    @abc.abstractmethod
    def _death(self) -> CommandFailed:
        """Return the error that says why the child's end of the pipe has closed."""


class Child(BaseChild):
    """A new process, whose value comes from entering the context manager `make(*args)`.

    The constructor does not wait, so that many children can start at once. The child ends after the
    first call that raises.
    """

    def __init__(
        self, name: str, make: Callable[..., contextlib.AbstractContextManager[Any]], *args: Any
    ) -> None:
        ours, theirs = _context.Pipe()
        super().__init__(name, ours)
        with theirs:
            self._process = _context.Process(target=_serve, args=(theirs, make, args), name=name)
            self._process.start()
        self.pid = self._process.pid

    @property
    def exit_code(self) -> int | None:
        """None while the child runs, and negative if a signal ended it."""
        return self._process.exitcode

    def kill(self, timeout: float = DEADLINE) -> None:
        """A process that is stuck in a driver outlives `timeout`, and is then left behind."""
        self._process.kill()
        self._process.join(timeout)
        # Otherwise multiprocessing would wait for it at exit, without a limit.
        multiprocessing.process._children.discard(self._process)  # type: ignore[attr-defined]
        self.pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.pipe.close()
            self._process.join(_EXIT_SECONDS)
        self.kill()

    def _death(self) -> CommandFailed:
        self._process.join(_EXIT_SECONDS)
        if (status := self.exit_code) is not None and status < 0:
            return ChildDied(f"{self.name} died of signal {-status}")
        return ChildDied(f"{self.name} exited early, with status {status}")


def call_all(children: Sequence[BaseChild], function: Callable[..., Any], *args: Any) -> list[Any]:
    """Make the same call in all the children at once, and return their results."""
    for child in children:
        child.begin(function, *args)
    return gather(children)


def gather(children: Sequence[BaseChild], timeout: float = DEADLINE) -> list[Any]:
    """Return the result of the call that each child has begun.

    The first failure is raised at once, since the other children may be waiting for that one.
    """
    deadline = time.monotonic() + timeout
    results: dict[BaseChild, Any] = {}
    while pending := [child.name for child in children if child not in results]:
        # A child that has answered is watched too, since it may die while it serves the others.
        ready = wait([child.pipe for child in children], max(deadline - time.monotonic(), 0))
        if not ready:
            raise CommandFailed(f"{', '.join(pending)} did not answer within {timeout:g} s")
        results |= {child: child._result() for child in children if child.pipe in ready}
    return [results[child] for child in children]


def _serve(
    pipe: Connection,
    make: Callable[..., contextlib.AbstractContextManager[Any]],
    args: tuple[Any, ...],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    try:
        with make(*args) as value:
            while request := _next_request(pipe):
                function, arguments = request
                pipe.send((function(value, *arguments), None))
    except Exception as error:  # noqa: BLE001 - the parent raises it
        summary = str(error)
        if not isinstance(error, CommandFailed):
            summary = f"{type(error).__name__}: {summary}"
        pipe.send((None, (summary, traceback.format_exc())))


def _next_request(pipe: Connection) -> Any:
    """Return None once the parent has finished with this child, or has died."""
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return None
