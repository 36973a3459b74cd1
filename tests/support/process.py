"""Another process that runs whatever a test hands it."""

import multiprocessing
import os
import signal
import threading
import traceback
import types

import cloudpickle
import psutil

from tests.support.waiting import DEADLINE, eventually

# Forking from a server that has done the imports starts a process in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["numpy", "pytest", "meshrdma", __name__])


class Process:
    """`run(function, *args)` calls `function(it, *args)` over there; lambdas are fine.

    `it` is a namespace that lasts as long as the process, for its agent and its tensors.
    """

    def __init__(self):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, dict(os.environ)))
        self._process.start()
        theirs.close()
        self._lock = threading.Lock()
        self.pid = self._process.pid

    def run(self, function, *args, timeout=DEADLINE):
        with self._lock:
            self.begin(function, *args)
            return self.finish(timeout)

    def begin(self, function, *args):
        """Start a call without waiting for it."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))

    def finish(self, timeout=DEADLINE):
        """The result of the call that `begin` started. Its exception is raised here."""
        assert self._pipe.poll(timeout), f"process {self.pid} did not answer within {timeout} s"
        result, error = cloudpickle.loads(self._pipe.recv_bytes())
        if error is not None:
            raise error
        return result

    def freeze(self):
        """SIGSTOP, and wait until every thread has stopped."""
        os.kill(self.pid, signal.SIGSTOP)
        process = psutil.Process(self.pid)
        eventually(
            lambda: all(_is_stopped(thread.id) for thread in process.threads()), "the freeze"
        )

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def let_exit(self):
        """It ends as a program does whose main function has returned."""
        self._pipe.close()

    def kill(self):
        self._process.kill()
        self._process.join(DEADLINE)
        self._pipe.close()

    @property
    def exit_code(self):
        """None while it runs."""
        return self._process.exitcode


def _is_stopped(thread_id):
    try:
        return psutil.Process(thread_id).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return True


def _serve(pipe, environment):
    os.environ.clear()
    os.environ.update(environment)
    it = types.SimpleNamespace()
    while True:
        try:
            function, args = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            outcome = function(it, *args), None
        except Exception as error:  # noqa: BLE001 - raised again in the test
            error.add_note(f"in process {os.getpid()}:\n{traceback.format_exc()}")
            outcome = None, error
        pipe.send_bytes(cloudpickle.dumps(outcome))
