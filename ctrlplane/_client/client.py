"""The public client, which inspects and controls the agents of one scope."""

import os
import secrets
import time
from collections.abc import Mapping
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

from ctrlplane._client import long_poll
from ctrlplane._client.http.endpoint import endpoints_of
from ctrlplane._client.http.pool import Pool
from ctrlplane._client.job import Job
from ctrlplane._schema.arguments import (
    FOREVER,
    check_integer,
    check_labels,
    check_name,
    check_scope,
    check_seconds,
    check_token,
)
from ctrlplane._schema.events import DEFAULT_EVENTS, MOST_EVENTS, EventsRequest
from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_VALUE_BYTES
from ctrlplane._schema.models import AgentSummary, Order
from ctrlplane._schema.protocol import (
    DEFAULT_PORT,
    DEFAULT_SCOPE,
    AnnouncementsRequest,
    BroadcastRequest,
    FoundAnnouncements,
    FoundJob,
    JobRequest,
    JobView,
    OrderRequest,
    SearchRequest,
    SubmitRequest,
    TopologyRequest,
)

T = TypeVar("T")

_REQUEST_TIMEOUT = 10.0


class Client:
    """A client that inspects and directs the agents of one scope, without being an agent itself.

    `url` defaults to MESHRDMA_CTRL_URL, or else http://127.0.0.1:3000, and may list replicas
    between commas. `token` defaults to MESHRDMA_TOKEN, and `scope` to that of a scoped token, or
    else "default". Nothing is sent until the first call. A call raises `ControlPlaneError` if no
    server is reachable, or if the server refuses it. Any thread may use the client, and leaving a
    `with` block closes it.

    Example:
        >>> with ctrlplane.Client(ctrl.url) as operator:
        ...     operator.list_agents()
        ['decode', 'prefill']
    """

    def __init__(
        self, url: str | None = None, scope: str | None = None, token: str | None = None
    ) -> None:
        if url is None:
            url = os.environ.get("MESHRDMA_CTRL_URL") or f"http://127.0.0.1:{DEFAULT_PORT}"
        token = check_token(os.environ.get("MESHRDMA_TOKEN") if token is None else token)
        self._scope = check_scope(scope, token) or DEFAULT_SCOPE
        self._pool = Pool(endpoints_of(url, token))
        self._request_timeout = _REQUEST_TIMEOUT  # An agent lowers this to its own timeout.

    @property
    def url(self) -> str:
        """The control plane's URL, or its replicas' URLs between commas.

        Example:
            >>> client.url == ctrl.url
            True
        """
        return self._pool.url

    @property
    def scope(self) -> str:
        """The scope whose agents this client sees.

        Example:
            >>> client.scope
            'default'
        """
        return self._scope

    def list_agents(
        self,
        select: Mapping[str, object] | None = None,
        *,
        at_least: int = 0,
        timeout: float | None = None,
    ) -> list[str]:
        """Return the sorted aliases of the live agents that have all the labels in `select`.

        The call waits until there are `at_least` of them, and raises `TimeoutError` after `timeout`
        seconds.

        Example:
            >>> client.list_agents({"role": "prefill"})
            ['prefill']
        """
        labels = check_labels(select)
        at_least = check_integer("at_least", at_least)
        seconds = check_seconds("timeout", timeout, if_none=FOREVER)
        margin = long_poll.margin_for(seconds, self._request_timeout)

        def search(wait: float) -> list[str]:
            request = SearchRequest(self._scope, labels, at_least, wait if at_least else 0.0)
            return self._pool.call("/v1/search", request, list[str], request.wait + margin)

        for aliases in long_poll.answers(search, time.monotonic() + seconds):
            if len(aliases) >= at_least:
                return aliases
        wanted = f" with labels {labels}" if labels else ""
        raise TimeoutError(
            f"saw {len(aliases)} of {at_least} agents{wanted} in scope {self._scope!r} "
            f"after {seconds:g} s; check that the rest are running and use {self.url}"
        )

    def get_resource(self, alias: str) -> dict[str, Any] | None:
        """Describe an agent as plain JSON. Return None if no agent holds the alias.

        The keys are `alias`, `host`, `labels`, `nics`, `transports`, `capabilities`, `memory_keys`
        (the sorted names of its regions) and `regions` (by name). Its last heartbeat gives `state`,
        `status`, `load` and `counters`. An agent publishes its regions about 50 ms after they have
        changed; `PeerAgent.get_resource` has no such lag.

        Example:
            >>> client.get_resource("prefill")["labels"]
            {'role': 'prefill'}
        """
        path = self._path("/v1/resource", alias=check_name("alias", alias))
        return self._call(path, None, dict[str, dict[str, Any] | None]).get("resource")

    def apply_topology(self, topology: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Replace the scope's topology, which says which agents should be linked.

        The argument is the path of a YAML or JSON file, or a mapping. A mistake in it raises a
        `ValueError` that names its place, and changes nothing.

        Example:
            >>> client.apply_topology({"links": [{"kind": "full-mesh"}]})
        """
        # This is imported here because agents need no YAML parser.
        from ctrlplane._client.topology_file import read_topology

        self._call("/v1/topology", TopologyRequest(read_topology(topology), self._scope), object)

    def get_topology(self) -> dict[str, Any]:
        """Return the scope's topology, in the form that `apply_topology` takes.

        Example:
            >>> client.apply_topology({"links": [{"kind": "ring"}]})
            >>> client.get_topology()["links"][0]["kind"]
            'ring'
        """
        return self._call(self._path("/v1/topology"), None, dict[str, Any])

    def topology_status(self) -> dict[str, Any]:
        """Compare the links that are wanted with the links that are up.

        Among the keys are `converged`, the counts `wanted` and `up`, `rules` and `links`. Links
        that differ from the topology are listed first.

        Example:
            >>> client.apply_topology({"links": [{"kind": "full-mesh"}]})
            >>> client.topology_status()["wanted"]
            1
        """
        return self._call(self._path("/v1/topology/status"), None, dict[str, Any])

    def events(
        self, alias: str | None = None, *, limit: int = DEFAULT_EVENTS
    ) -> list[dict[str, Any]]:
        """Return the scope's latest `limit` events, or those of one alias, oldest first.

        Each has the keys `time` (Unix time), `kind`, `alias`, `host` and `reason`. The kinds are
        "joined", "left", "replaced", "lost" and "link-failed". For the last of these, `peer` and
        `transport` name the link, and otherwise they are None. `limit` may be up to 10,000.

        Example:
            >>> other.shutdown()
            >>> [event["kind"] for event in client.events("prefill")]
            ['joined', 'left']
        """
        request = EventsRequest(
            self._scope,
            None if alias is None else check_name("alias", alias),
            check_integer("limit", limit, 1, MOST_EVENTS),
        )
        return self._call("/v1/events", request, list[dict[str, Any]])

    def drain(self, alias: str) -> None:
        """Tell an agent to take no more commands and finish its work. Then its `wait_stopped`
        returns.

        Example:
            >>> client.drain("decode")
            >>> agent.wait_stopped()
            True
        """
        self._order(alias, "drain")

    def stop(self, alias: str) -> None:
        """Tell an agent to take no more commands. Its `wait_stopped` returns at once.

        Example:
            >>> client.stop("decode")
            >>> agent.wait_stopped()
            True
        """
        self._order(alias, "stop")

    def submit(
        self,
        command: str,
        args: Any = None,
        *,
        to: str | None = None,
        select: Mapping[str, object] | None = None,
        id: str | None = None,
        retries: int = 0,
    ) -> Job:
        """Have one agent run a command, and return the job.

        The agent is the one named by `to`, or any free one that has the labels in `select`. The job
        waits while there is none. If its agent is lost, it is tried up to `retries` more times.
        Submitting an `id` again returns the same job and runs nothing.

        Example:
            >>> agent.on_command("double", lambda command: 2 * command.args)
            >>> client.submit("double", 21, to="decode").result()
            42
        """
        request = SubmitRequest(
            secrets.token_hex(16) if id is None else check_name("id", id),
            check_name("command", command),
            plain_json("args", args, MAX_VALUE_BYTES),
            None if to is None else check_name("to", to),
            check_labels(select),
            check_integer("retries", retries),
            self._scope,
        )
        return self._job(self._call("/v1/jobs/submit", request, JobView))

    def broadcast(
        self, command: str, args: Any = None, *, select: Mapping[str, object] | None = None
    ) -> dict[str, Job]:
        """Have every running agent with the labels in `select` run a command. Return jobs by alias.

        Example:
            >>> other.on_command("ping", lambda command: "pong")
            >>> client.broadcast("ping", select={"role": "prefill"})["prefill"].result()
            'pong'
        """
        request = BroadcastRequest(
            secrets.token_hex(16),
            check_name("command", command),
            plain_json("args", args, MAX_VALUE_BYTES),
            check_labels(select),
            self._scope,
        )
        views = self._call("/v1/jobs/broadcast", request, dict[str, JobView])
        return {alias: self._job(view) for alias, view in views.items()}

    def job(self, id: str) -> Job | None:
        """Return the job with that id, or None if there was none or it has expired.

        Example:
            >>> _ = client.submit("evaluate", id="trial-3")
            >>> client.job("trial-3").state
            'pending'
        """
        request = JobRequest(check_name("id", id), self._scope)
        view = self._call("/v1/jobs/get", request, FoundJob).job
        return None if view is None else self._job(view)

    def close(self) -> None:
        """Close the client's connections. Calls in progress raise. Closing again does nothing.

        Example:
            >>> client.close()
        """
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.url!r}, scope={self._scope!r})"

    def _announcements(
        self, topic: str, since: str | None, timeout: float | None
    ) -> FoundAnnouncements:
        def ask(wait: float) -> FoundAnnouncements:
            request = AnnouncementsRequest(topic, self._scope, since, wait)
            limit = wait + self._request_timeout
            return self._pool.call("/v1/announcements", request, FoundAnnouncements, limit)

        deadline = time.monotonic() + check_seconds("timeout", timeout, if_none=FOREVER)
        for found in long_poll.answers(ask, deadline):
            if found.tag != since:
                break
        return found

    def _topics(self, prefix: str) -> list[str]:
        return self._call(self._path("/v1/topics", prefix=prefix), None, list[str])

    def _summaries(self) -> list[AgentSummary]:
        return self._call(self._path("/v1/agents"), None, list[AgentSummary])

    def _order(self, alias: str, order: Order) -> None:
        self._call(
            "/v1/order", OrderRequest(check_name("alias", alias), order, self._scope), object
        )

    def _job(self, view: JobView) -> Job:
        return Job(self._pool, self._scope, self._request_timeout, view)

    def _call(self, path: str, body: object, model: type[T]) -> T:
        return self._pool.call(path, body, model, self._request_timeout)

    def _path(self, route: str, **query: str) -> str:
        # Names go in the query, because "." and "/" would not survive the normalisation of a path.
        return f"{route}?{urlencode({'scope': self._scope, **query})}"
