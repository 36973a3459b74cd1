"""Submitting, running, retrying, cancelling and expiring commands."""

import collections
import os
import queue
import threading

import numpy as np
import pytest

import ctrlplane
from ctrlplane import CommandFailed, ControlPlaneError
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.services import dispatcher, jobs
from ctrlplane._server.settings import Settings
from meshrdma._testing import Hooks
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually


class BlockingHandler:
    """A command handler that records each call, and blocks until `release` is set."""

    def __init__(self):
        self._begun, self.release = queue.SimpleQueue(), threading.Event()

    def __call__(self, command):
        self._begun.put(command)
        assert self.release.wait(DEADLINE)
        return command.args

    def next(self):
        return self._begun.get(timeout=DEADLINE)


def test_a_command_waits_for_a_matching_agent_and_returns_json(fleet):
    mesh, client = fleet
    job = client.submit("sum", {"of": np.arange(4)}, select={"gpu": True}, id="job/1")
    mesh.agent("plain").on_command("sum", lambda command: "wrong agent")
    with pytest.raises(TimeoutError, match="waiting for a matching agent"):
        job.result(0.2)
    assert (job.state, job.agent) == ("pending", None)
    worker = mesh.agent("worker", labels={"gpu": True})
    worker.on_command("sum", lambda it: [it.id, it.attempt, np.sum(it.args["of"]), it.cancelled])
    assert job.result(DEADLINE) == ["job/1", 1, 6, False]
    assert (job.state, job.agent, job.attempts, job.cancel()) == ("succeeded", "worker", 1, False)


def test_each_job_runs_once_and_within_each_agents_concurrency(fleet):
    mesh, client = fleet
    ran, handlers = collections.Counter(), {1: BlockingHandler(), 3: BlockingHandler()}
    for concurrency, handler in handlers.items():
        mesh.agent().on_command("work", lambda it, g=handler: ran.update([g(it)]), concurrency)
    submitted = [client.submit("work", index) for index in range(30)]
    begun = [
        handler.next().args for concurrency, handler in handlers.items() for _ in range(concurrency)
    ]
    assert sorted(begun) == [0, 1, 2, 3]
    assert {job.state for job in submitted[4:]} == {"pending"}
    for handler in handlers.values():
        handler.release.set()
    for job in submitted:
        job.result(DEADLINE)
    assert ran == dict.fromkeys(range(30), 1)


def test_a_named_agent_gets_its_command_and_holds_up_no_other(fleet):
    mesh, client = fleet
    early = client.submit("who", to="late")
    mesh.agent("first").on_command("who", lambda command: "first")
    assert client.submit("who").result(DEADLINE) == "first"

    async def answer(command):
        return "late"

    mesh.agent("late").on_command("who", answer)
    assert early.result(DEADLINE) == "late"


def test_an_id_is_run_once_and_never_stands_for_another_command(fleet):
    mesh, client = fleet
    calls = []
    mesh.agent().on_command("work", lambda command: calls.append(command.id) or len(calls))
    for arguments in ({"a": 1, "b": 2}, {"b": 2, "a": 1}):
        assert client.submit("work", arguments, id="trial").result(DEADLINE) == 1
    assert client.job("trial").result(0) == 1
    assert client.job("unknown") is None
    with pytest.raises(ControlPlaneError, match="choose another id"):
        client.submit("work", {"a": 2}, id="trial")


def test_a_broadcast_reaches_each_match_and_waits_for_none_that_has_gone(fleet):
    mesh, client = fleet
    agents = {alias: mesh.agent(alias, labels={"role": "reader"}) for alias in ("a", "b", "gone")}
    mesh.agent("trainer")
    sent = client.broadcast("pull", 7, select={"role": "reader"})
    assert sent.keys() == agents.keys()
    agents.pop("gone").shutdown()
    mesh.agent("gone", labels={"role": "reader"}).on_command("pull", lambda command: "new run")
    for alias, agent in agents.items():
        agent.on_command("pull", lambda command, alias=alias: [alias, command.args])
        assert sent[alias].result(DEADLINE) == [alias, 7]
    with pytest.raises(CommandFailed, match="never ran"):
        sent["gone"].result(DEADLINE)
    assert client.broadcast("pull", select={"role": "none"}) == {}


def test_cancelling_reaches_the_handler_which_keeps_its_place_until_it_returns(fleet):
    mesh, client = fleet
    mesh.agent().on_command("work", handler := BlockingHandler())
    running, waiting, last = (client.submit("work", index) for index in range(3))
    command = handler.next()
    assert waiting.cancel()
    assert running.cancel()
    eventually(lambda: command.cancelled)
    with pytest.raises(CommandFailed, match="was cancelled"):
        running.result(DEADLINE)
    assert last.state == "pending"
    handler.release.set()
    assert last.result(DEADLINE) == 2
    assert handler.next().args == 2
    assert client.job(running.id).state == "cancelled"


def fail_with_a_note(command):
    error = KeyError("lr")
    error.add_note("in trial 3")
    raise error


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (lambda command: 1 / 0, r"(?s)failed on 'worker': ZeroDivisionError.*test_commands.py"),
        (lambda command: exit(3), "SystemExit"),
        (lambda command: compile("1 +", "typed", "eval"), r"SyntaxError: \w+ syntax"),
        (fail_with_a_note, "KeyError: 'lr'\nin trial 3"),
        (lambda command: {"loss": float("nan")}, "must be JSON"),
        (lambda command: object(), "holds a object"),
        (lambda command: "x" * 2**20, "move bulk data as a tensor"),
        (lambda command: open("\udcff" * 9000), "OSError"),  # noqa: SIM115
    ],
)
def test_a_handlers_failure_fails_the_job_at_once_and_spares_the_agent(
    mesh, client, handler, message
):
    worker = mesh.agent("worker")
    worker.on_command("work", handler)
    job = client.submit("work", retries=3)
    with pytest.raises(CommandFailed, match=message):
        job.result(DEADLINE)
    assert job.attempts == 1
    worker.on_command("work", lambda command: "mended")
    assert client.submit("work").result(DEADLINE) == "mended"


@pytest.mark.parametrize("retries", [1, 2])
def test_a_job_whose_agent_dies_is_retried_up_to_its_limit(fleet, retries):
    mesh, client = fleet
    job = client.submit("work", retries=retries)
    for _ in range(2):
        target = mesh.target("worker")
        target.begin(lambda it: it.agent.on_command("work", lambda command: os._exit(1)))
        eventually(lambda target=target: target.exit_code == 1)
    mesh.agent("worker").on_command("work", lambda command: command.attempt)
    if retries == 2:
        assert job.result(DEADLINE) == 3
    else:
        with pytest.raises(CommandFailed, match="lost its agent 'worker' in attempt 2"):
            job.result(DEADLINE)


def test_what_a_shutdown_cuts_short_is_retried_and_not_taken_for_a_result(mesh, client):
    first = mesh.agent()
    first.on_command("work", lambda command: eventually(lambda: command.cancelled) and "partial")
    job = client.submit("work", retries=1)
    eventually(lambda: Hooks(first).running_commands())
    first.shutdown()
    mesh.agent().on_command("work", lambda command: "whole")
    assert job.result(DEADLINE) == "whole"


def test_a_handler_that_shuts_its_agent_down_has_lost_it(mesh, client):
    worker = mesh.agent("worker")
    worker.on_command("quit", lambda command: worker.shutdown())
    with pytest.raises(CommandFailed, match="lost its agent 'worker'"):
        client.submit("quit").result(DEADLINE)


def test_a_frozen_agent_loses_its_job_and_its_late_result_is_ignored():
    with (
        ServerThread(Settings(lease=1)) as server,
        Mesh(server.url) as mesh,
        ctrlplane.Client(server.url, mesh.scope) as client,
    ):

        def serve(it):
            it.commands = []

            def work(command):
                it.commands.append(command)
                return eventually(lambda: command.cancelled) and "late"

            it.agent.on_command("work", work)

        (slow := mesh.target()).run(serve)
        job = client.submit("work", retries=1)
        eventually(lambda: slow.run(lambda it: len(it.commands)))
        slow.freeze()
        mesh.agent().on_command("work", handler := BlockingHandler())
        assert handler.next().attempt == 2
        slow.thaw()
        eventually(lambda: slow.run(lambda it: not Hooks(it.agent).running_commands()))
        assert job.state == "running"
        handler.release.set()
        assert job.result(DEADLINE) is None


def test_finished_jobs_expire_by_age_and_by_number(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_FINISHED_JOBS", 2)
    monkeypatch.setattr(jobs, "MAX_OPEN_JOBS", 4)
    for keep, kept in ((0.2, []), (3600, ["1", "2"])):
        with (
            ServerThread(Settings(keep_finished=keep)) as server,
            ctrlplane.Client(server.url) as c,
        ):
            submitted = [c.submit("work", id=id) for id in "0123"]
            with pytest.raises(ControlPlaneError, match="limit is 4 unfinished"):
                c.submit("work")
            for job in submitted[:3]:
                job.cancel()
            eventually(lambda c=c, k=kept: [id for id in "0123" if c.job(id)] == [*k, "3"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.submit("work", {1, 2}), TypeError, "args must be JSON"),
        (lambda c: c.submit("work", "x" * 2**20), ValueError, "limit"),
        (lambda c: c.submit("work", eval("[" * 70 + "]" * 70)), ValueError, "nested"),
        (lambda c: c.submit("work", retries=-1), ValueError, "retries"),
        (lambda c: c.submit("work", id=7), TypeError, "id must be a str"),
        (lambda c: c.submit(""), ValueError, "command"),
        (lambda c: c.submit("work").result(-1), ValueError, "timeout"),
    ],
)
def test_bad_arguments(client, call, error, message):
    with pytest.raises(error, match=message):
        call(client)
