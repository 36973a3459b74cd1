"""A child process that runs whatever a test hands it, built on the product's `Child`."""

import contextlib
import os
import signal
import threading
import traceback
import types

import cloudpickle
import psutil

from meshrdma._cli import children
from tests.support.waiting import DEADLINE, eventually

# With these imports done in the fork server, a process starts in milliseconds.
children.preload("numpy", "pytest", "meshrdma", __name__)


class Process(children.Child):
    """`run(function, *args)` calls `function(it, *args)` in the child.

    `it` is a namespace that lasts as long as the process, for its agent and its tensors. Unlike a
    plain `Child`, it takes lambdas and closures, and it survives an exception, which the test gets.
    """

    def __init__(self):
        super().__init__("the test's child process", _namespace, dict(os.environ))
        self._lock = threading.Lock()

    def run(self, function, *args, timeout=DEADLINE):
        with self._lock:
            self.begin(function, *args)
            return self.finish(timeout)

    call = run

    def begin(self, function, *args):
        """Start a call without waiting for it."""
        super().begin(_call_pickled, cloudpickle.dumps((function, args)))

    def finish(self, timeout=DEADLINE):
        """Return the result of the call that `begin` started, or raise its exception."""
        result, error = cloudpickle.loads(*children.gather([self], timeout))
        if error is not None:
            raise error
        return result

    def freeze(self):
        """Send SIGSTOP, and wait until every thread has stopped."""
        os.kill(self.pid, signal.SIGSTOP)
        process = psutil.Process(self.pid)
        eventually(
            lambda: all(_is_stopped(thread.id) for thread in process.threads()), "the freeze"
        )

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def let_exit(self):
        """Let the process end as a program does when its main function returns."""
        self.pipe.close()


def _is_stopped(thread_id):
    try:
        return psutil.Process(thread_id).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return True


def _namespace(environment):
    """Undo what sets a `Child` apart from an ordinary program, and return `it`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()  # It is the fork server's, which may be older than the test's.
    os.environ.update(environment)
    return contextlib.nullcontext(types.SimpleNamespace())


def _call_pickled(it, request):
    function, args = cloudpickle.loads(request)
    try:
        outcome = function(it, *args), None
    except Exception as error:  # noqa: BLE001 - raised again in the test
        error.add_note(f"in process {os.getpid()}:\n{traceback.format_exc()}")
        outcome = None, error
    return cloudpickle.dumps(outcome)
