"""The handle with which a submitter follows a command."""

import time
from functools import partial
from typing import Any

from ctrlplane._client import long_poll
from ctrlplane._client.http.pool import Pool
from ctrlplane._schema.arguments import FOREVER, check_seconds
from ctrlplane._schema.errors import CommandFailed, ControlPlaneError
from ctrlplane._schema.protocol import (
    FINAL_STATES,
    FoundJob,
    JobRequest,
    JobState,
    JobView,
    SearchRequest,
)
from ctrlplane._schema.spelling import did_you_mean

_OUTAGE_SECONDS = 60.0  # how long `result` keeps trying while the control plane is down


class Job:
    """A submitted command, as its submitter follows it.

    It comes from `Client.submit`, `Client.broadcast` or `Client.job`, and can be used while that
    client is open. Any thread may use it.

    Example:
        >>> client.submit("evaluate", id="trial-3")
        <Job 'trial-3' of 'evaluate', last seen pending>
    """

    def __init__(self, pool: Pool, scope: str, request_timeout: float, view: JobView) -> None:
        self._pool = pool
        self._scope = scope
        self._request_timeout = request_timeout
        self._view = view

    @property
    def id(self) -> str:
        """The id by which `Client.job` finds the job.

        Example:
            >>> client.submit("evaluate", id="trial-3").id
            'trial-3'
        """
        return self._view.id

    @property
    def state(self) -> JobState:
        """The job's state now: "pending", "running", "succeeded", "failed" or "cancelled".

        Example:
            >>> client.submit("evaluate").state
            'pending'
        """
        return self._request("/v1/jobs/get").state

    @property
    def agent(self) -> str | None:
        """The alias of the agent that runs the job, or that ran it last.

        Example:
            >>> agent.on_command("ping", lambda command: "pong")
            >>> _ = (job := client.submit("ping")).result()
            >>> job.agent
            'decode'
        """
        return self._request("/v1/jobs/get").agent

    @property
    def attempts(self) -> int:
        """How many times the job has been given to an agent.

        Example:
            >>> client.submit("evaluate").attempts
            0
        """
        return self._request("/v1/jobs/get").attempts

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the handler's return value, even through a restart of the control plane.

        It raises `CommandFailed` if the job failed or was cancelled. If `timeout` seconds run out
        it raises `TimeoutError`, and the job goes on.

        Example:
            >>> agent.on_command("ping", lambda command: "pong")
            >>> client.submit("ping").result(timeout=10)
            'pong'
        """
        seconds = check_seconds("timeout", timeout, if_none=FOREVER)
        margin = long_poll.margin_for(seconds, self._request_timeout)
        get = partial(self._request, "/v1/jobs/get", margin=margin)
        for view in long_poll.answers(get, time.monotonic() + seconds, _OUTAGE_SECONDS):
            if view.state == "succeeded":
                return view.result
            if view.state in FINAL_STATES:
                raise CommandFailed(f"{self._title()} {view.error}")
        absence = self._absence(view.to, margin) if view.to and view.state == "pending" else ""
        where = (
            f"running on {view.agent!r}"
            if view.state == "running"
            else "waiting for a matching agent that has called on_command and is free"
        )
        raise TimeoutError(f"{self._title()} is still {where} after {seconds:g} s{absence}")

    def cancel(self) -> bool:
        """End the job now. Return False if it has already succeeded or failed.

        A running handler sees `command.cancelled` become True.

        Example:
            >>> client.submit("evaluate").cancel()
            True
        """
        return self._request("/v1/jobs/cancel").state == "cancelled"

    def __repr__(self) -> str:
        return f"<Job {self.id!r} of {self._view.command!r}, last seen {self._view.state}>"

    def _title(self) -> str:
        return f"the command {self._view.command!r} (job {self.id!r})"

    def _absence(self, alias: str, timeout: float) -> str:
        """Return a clause for an error if no agent has the alias, and otherwise nothing."""
        try:
            request = SearchRequest(self._scope)
            aliases = dict.fromkeys(self._pool.call("/v1/search", request, list[str], timeout))
        except ControlPlaneError as error:
            return f"; {error}"
        if alias in aliases:
            return ""
        return f"; there is no agent {alias!r}{did_you_mean(alias, aliases, scan_all=True)}"

    def _request(self, path: str, wait: float = 0.0, margin: float | None = None) -> JobView:
        if (view := self._view).state in FINAL_STATES:
            return view
        request, timeout = JobRequest(self.id, self._scope, wait), margin or self._request_timeout
        if (found := self._pool.call(path, request, FoundJob, wait + timeout).job) is None:
            raise CommandFailed(
                f"the control plane no longer knows {self._title()}: it finished and expired, "
                "or the server restarted without its store"
            )
        self._view = found
        return found
