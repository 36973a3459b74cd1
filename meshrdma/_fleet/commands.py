"""Runs the commands that the control plane gives this agent.

A task is one attempt at a job, and its claim identifies it. The control plane sends the whole list
of an agent's tasks whenever it changes. A new task is started, and one that is marked as cancelled
or is missing is cancelled, so a lost message does no harm.
"""

import asyncio
import collections
import inspect
import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any, final

from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_COMMAND_NAMES, MAX_ERROR_LENGTH, MAX_VALUE_BYTES
from ctrlplane._schema.models import Task
from meshrdma._base.event_loop import EventLoop
from meshrdma._base.threads import keep_running, own_work, start_thread
from meshrdma._control.presence import Presence

_log = logging.getLogger("meshrdma")

_SHUTDOWN_TIMEOUT = 1.0
_CLAIMS_REMEMBERED = 10_000
_OUTCOME_LOST = "it has run already, but its outcome was lost in a restore of the store"


@final
class Command:
    """One attempt at a job, as the handler that `PeerAgent.on_command` registered sees it.

    Example:
        >>> agent.on_command("greet", lambda command: f"hello, {command.args}")
        >>> client.submit("greet", "world").result()
        'hello, world'
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._is_cancelled = task.cancelled
        self._has_seen_cancel = False

    @property
    def id(self) -> str:
        """The job's id, which is the same in every attempt.

        Example:
            >>> agent.on_command("name", lambda command: command.id)
            >>> client.submit("name", id="trial-3").result()
            'trial-3'
        """
        return self._task.id

    @property
    def args(self) -> Any:
        """The JSON value that was submitted with the job.

        Example:
            >>> agent.on_command("rate", lambda command: command.args["lr"])
            >>> client.submit("rate", {"lr": 0.1}).result()
            0.1
        """
        return self._task.args

    @property
    def attempt(self) -> int:
        """The number of this attempt, starting at 1.

        Example:
            >>> agent.on_command("count", lambda command: command.attempt)
            >>> client.submit("count", retries=2).result()
            1
        """
        return self._task.attempt

    @property
    def cancelled(self) -> bool:
        """Whether the handler should give up.

        It becomes True when the job is cancelled or taken from this agent, or the agent shuts down.

        Example:
            >>> agent.on_command("check", lambda command: command.cancelled)
            >>> client.submit("check").result()
            False
        """
        self._has_seen_cancel = is_cancelled = self._is_cancelled
        return is_cancelled

    def __repr__(self) -> str:
        return f"<Command {self._task.command!r}, job {self.id!r}, attempt {self.attempt}>"


Handler = Callable[[Command], object]


class Commands:
    """The command handlers, and a mesh-command thread for each task that is running.

    Its methods take a lock, so only the agent's own threads may call them.
    """

    def __init__(self, presence: Presence, event_loop: EventLoop) -> None:
        self._presence, self._event_loop = presence, event_loop
        self._changed = threading.Condition()
        self._handlers: dict[str, tuple[Handler, int]] = {}  # each with its concurrency
        self._listed: set[str] = set()  # the claims of the latest list
        self._unfinished: dict[str, Command] = {}  # by claim
        self._waiting: list[Command] = []
        # A store that is restored from a backup may list these claims again.
        self._ended: collections.OrderedDict[str, None] = collections.OrderedDict()
        self._busy: collections.Counter[str] = collections.Counter()  # running, by command name
        self._threads: set[threading.Thread] = set()
        self._is_withdrawn = self._is_closing = self._is_closed = False

    @property
    def count(self) -> int:
        return len(self._unfinished)

    def register(self, name: str, handler: Handler, concurrency: int) -> None:
        with self._changed:
            if name not in self._handlers and len(self._handlers) >= MAX_COMMAND_NAMES:
                raise ValueError(f"an agent can take {MAX_COMMAND_NAMES} kinds of command")
            self._handlers[name] = (handler, concurrency)
            if not self._is_withdrawn:
                limits = {key: limit for key, (_, limit) in self._handlers.items()}
                self._presence.set_commands(limits)

    def withdraw(self) -> None:
        """Take no more tasks, even if the control plane forgets that it ordered a drain or stop."""
        with self._changed:
            self._is_withdrawn = True
            if self._handlers:
                self._presence.set_commands({})

    def observe(self, tasks: list[Task]) -> None:
        """Take in the control plane's latest list of this agent's tasks."""
        with self._changed:
            for task in tasks:
                if task.claim not in self._listed and task.claim not in self._unfinished:
                    self._unfinished[task.claim] = Command(task)
                    self._waiting.append(self._unfinished[task.claim])
            self._listed = {task.claim for task in tasks}
            wanted = {task.claim for task in tasks if not task.cancelled}
            for claim, command in self._unfinished.items():
                command._is_cancelled |= claim not in wanted
            self._event_loop.insist(self._start_some)

    def await_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished or self._is_closed)

    @own_work()
    def close(self) -> None:
        """Cancel all tasks, and give their handlers a moment to return.

        The job of a handler that is still running after that is treated as if its agent had died.
        """
        with self._changed:
            self._is_closing = True
            for command in self._unfinished.values():
                command._is_cancelled = True
            caller = {threading.current_thread()}
            self._changed.wait_for(lambda: self._threads <= caller, _SHUTDOWN_TIMEOUT)
            self._is_closed = True
            self._changed.notify_all()

    def _start_some(self) -> None:
        """Start waiting tasks. A cancelled handler counts against the limit until it returns."""
        with self._changed:
            for command in [] if self._is_closing else list(self._waiting):
                name = command._task.command
                handler, concurrency = self._handlers[name]
                if self._busy[name] < concurrency:
                    self._threads.add(start_thread("mesh-command", self._run, handler, command))
                    self._waiting.remove(command)
                    self._busy[name] += 1

    def _run(self, handler: Handler, command: Command) -> None:
        task = command._task
        try:
            try:
                if command.cancelled or task.claim in self._ended:
                    result, error = None, None if command.cancelled else _OUTCOME_LOST
                else:
                    result, error = _outcome(handler, command)
            except MemoryError:  # There was none left to describe the handler's own error.
                result, error = None, "MemoryError"
            # If a shutdown cut the handler short, report nothing, so that the job is retried.
            if not (self._is_closed or (self._is_closing and command._has_seen_cancel)):
                with own_work():
                    keep_running(self._presence.report_result, task, result, error)
        finally:
            with own_work(), self._changed:
                del self._unfinished[task.claim]
                self._ended[task.claim] = None
                if len(self._ended) > _CLAIMS_REMEMBERED:
                    self._ended.popitem(last=False)
                self._busy[task.command] -= 1
                self._threads.remove(threading.current_thread())
                self._event_loop.insist(self._start_some)
                self._changed.notify_all()


def _outcome(handler: Handler, command: Command) -> tuple[object, str | None]:
    try:
        result = handler(command)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return plain_json("the handler's result", result, MAX_VALUE_BYTES), None
    except BaseException as error:  # noqa: BLE001 - the job's submitter gets it, SystemExit too
        _log.info("%r raised", command, exc_info=True)
        summary = "".join(traceback.format_exception_only(error)).strip()[: MAX_ERROR_LENGTH // 2]
        frames = "".join(traceback.format_tb(error.__traceback__)[1:])[-MAX_ERROR_LENGTH // 4 :]
        return None, f"{summary}\n{frames}".rstrip().encode(errors="replace").decode()
