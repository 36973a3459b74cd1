"""What the server lets a scoped token do, and how clients and the command line use one."""

import hashlib
import secrets

import httpx
import msgspec
import pytest
from typer.testing import CliRunner

import ctrlplane
from ctrlplane._cli.main import app
from ctrlplane._schema import protocol as wire
from ctrlplane._schema import tokens
from ctrlplane._schema.errors import Forbidden, Rejected, Unauthorized
from ctrlplane._schema.models import Changes, Counters, Report, Traffic
from ctrlplane._schema.uploads import UPLOAD_HEADER, Part
from ctrlplane._server.http import app as server_app
from ctrlplane._server.http.access import Need
from ctrlplane._server.http.routes import ROUTES
from ctrlplane._server.http.routing import Routes
from ctrlplane._server.services import jobs
from tests.support.waiting import eventually

from .support import CONTACT_SECRET, TIMEOUT, owner_of, record

ADMIN = "the-administrator"
OURS = ctrlplane.scoped_token("ours", token=ADMIN)
READ_ONLY = ctrlplane.scoped_token("ours", read_only=True, token=ADMIN)
GUARDED = [route for route in ROUTES if not route.is_open]
UNSCOPED = {"/metrics", "/v1/part"}  # They name no scope, and have tests of their own.
FOR_LOOKING = {
    *("GET /metrics", "GET /v1/overview", "POST /v1/dashboard", "POST /v1/events"),
    *("GET /v1/agents", "POST /v1/search", "GET /v1/resource"),
    *("GET /v1/topology", "GET /v1/topology/status"),
}


@pytest.fixture
def server(start):
    return start(token=ADMIN, lease=60)


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        yield http


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def post(http, path, token, body):
    return http.post(path, content=msgspec.json.encode(body), headers=bearer(token))


def call(http, route, token, scope):
    """Send a well-formed request about a scope, or about none. Its caller has not joined."""
    mine = record("new")
    values = {
        **{"caller": wire.Caller(scope, "new", mine.run, owner_of("new")), "record": mine},
        **{"alias": "a", "prefix": "t", "topic": "t", "id": "j", "command": "c", "claim": "c"},
        **{"changes": {}, "order": "drain", "topology": {"links": []}},
        **{"upload": secrets.token_hex(16), "number": 1, "content": b"{"},
        **({} if scope is None else {"scope": scope}),
    }
    if "body" not in route.parameters:
        query = {name: values[name] for name in route.parameters if name in values}
        return http.get(route.path, params=query, headers=bearer(token))
    fields = msgspec.structs.fields(route.parameters["body"])
    body = {it.name: values[it.name] for it in fields if it.name in values}
    return post(http, route.path, token, body)


def enter(http, scope, mine, changes=None):
    """Join an agent, and return a function that sends its report."""
    caller = wire.Caller(scope, mine.alias, mine.run, owner_of(mine.alias))
    request = wire.JoinRequest(caller, mine, changes or Changes())
    post(http, "/v1/join", ADMIN, request).raise_for_status()
    return lambda **report: post(
        http, "/v1/heartbeat", ADMIN, wire.Beat(caller, Report(1, **report))
    ).raise_for_status()


def run(*arguments):
    return CliRunner().invoke(app, arguments)


@pytest.mark.parametrize("other", ["theirs", "default", "ours/", "Ours"])
def test_every_route_refuses_another_scope(http, other):
    for route in GUARDED:
        if route.path not in UNSCOPED:
            response = call(http, route, OURS, other)
            assert response.status_code == 403, route.path
            assert response.json()["error"] == "forbidden"
            assert f"is for scope 'ours', not {other!r}" in response.json()["message"]
    assert http.get("/v1/overview", headers=bearer(ADMIN)).json()["scopes"] == []


def test_every_route_serves_the_tokens_own_scope(http):
    for route in GUARDED:
        # The agent that a route speaks of is absent, or is another run.
        assert call(http, route, OURS, "ours").status_code in (200, 404, 409, 410), route.path


def test_a_request_that_names_no_scope_is_about_the_tokens(http):
    enter(http, "ours", record("a"))
    enter(http, "default", record("b"))
    assert post(http, "/v1/search", OURS, {}).json() == ["a"]
    assert [it["alias"] for it in http.get("/v1/agents", headers=bearer(OURS)).json()] == ["a"]
    assert post(http, "/v1/search", ADMIN, {}).json() == ["b"]


def test_a_read_only_token_only_looks(http, connect):
    enter(http, "ours", record("a"), Changes(announcements={"t": "an-announcement"}))
    connect(token=OURS).submit("c", "some-arguments", id="j")
    served = set()
    for route in GUARDED:
        response = call(http, route, READ_ONLY, "ours")
        if response.status_code == 200:
            served.add(f"{route.method} {route.path}")
        else:
            assert response.status_code == 403
            assert "scope 'ours' is read-only" in response.json()["message"]
        for private in (CONTACT_SECRET, "an-announcement", "some-arguments"):
            assert private not in response.text
        if route.path not in UNSCOPED:
            assert call(http, route, READ_ONLY, "theirs").status_code == 403
    assert served == FOR_LOOKING
    with pytest.raises(Forbidden, match="read-only"):
        connect(token=READ_ONLY).stop("a")
    assert tokens.link_key(READ_ONLY, "ours") != tokens.link_key(OURS, "ours")


def test_no_response_shows_anything_of_another_scope(http, connect, join, follow):
    theirs = connect(scope="hidden-scope", token=ADMIN)
    report = enter(http, theirs.scope, record("hidden-a"), Changes(announcements={"t": "hidden"}))
    report(counters={"hidden-transport": Counters(reads=5)}, status={"hidden": 1})
    enter(http, "ours", record("a"))(counters={"tcp": Counters(reads=3)})
    theirs.submit("hidden-command", id="j")
    follow(join("hidden-lost", via=theirs)).close()
    join("hidden-left", via=connect(scope="hidden-past", token=ADMIN)).leave(TIMEOUT)
    eventually(lambda: theirs.events()[-1]["kind"] == "lost")

    for route in GUARDED:
        assert "hidden" not in call(http, route, OURS, "ours").text, route.path
    assert "hidden" not in post(http, "/v1/order", OURS, {"alias": "hiden-a", "order": "stop"}).text
    ours, every = (http.get("/metrics", headers=bearer(it)).text for it in (READ_ONLY, ADMIN))
    assert 'meshrdma_transfers_total{op="read",transport="tcp"} 3.0' in ours
    assert 'meshrdma_transfers_total{op="read",transport="tcp"} 3.0' in every
    assert 'meshrdma_transfers_total{op="read",transport="hidden-transport"} 5.0' in every
    assert 'meshrdma_agents_lost{scope="hidden-scope"} 1.0' in every
    scopes = post(http, "/v1/dashboard", ADMIN, {}).json()["scopes"]
    assert scopes == ["hidden-scope", "ours", "hidden-past"]


def test_a_report_does_not_count_towards_an_agent_of_another_scope(http):
    target = record("target")
    enter(http, "theirs", target)()
    for scope, nbytes in [("ours", 1000), ("theirs", 7)]:
        enter(http, scope, record("reader"))(traffic={"target": Traffic(target.run, nbytes)})
    rows = post(http, "/v1/dashboard", ADMIN, {"scope": "theirs"}).json()["agents"]["rows"]
    assert {it["alias"]: it["flow"]["served"] for it in rows} == {"reader": 0, "target": 7}


def test_one_scope_does_not_use_up_the_commands_of_another(connect, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_OPEN_JOBS", 1)
    ours = connect(token=OURS)
    ours.submit("work")
    with pytest.raises(Rejected, match="limit is 1"):
        ours.submit("work")
    assert connect(token=ADMIN).submit("work").state == "pending"


def test_the_parts_of_a_body_belong_to_a_scope_and_are_checked_as_a_whole(http):
    def finish(token, upload):
        headers = bearer(token) | {UPLOAD_HEADER: f"{upload} 1"}
        return http.post("/v1/search", content=b"{", headers=headers).status_code

    for owner, status in [(ADMIN, 200), (OURS, 403)]:
        part = Part(secrets.token_hex(16), 1, b'"scope": "theirs"}')
        post(http, "/v1/part", owner, part).raise_for_status()
        assert finish(ctrlplane.scoped_token("theirs", token=ADMIN), part.upload) == 409
        assert finish(owner, part.upload) == status


def test_a_route_that_declares_nothing_is_the_administrators(start, monkeypatch):
    async def new(scope: str) -> str:
        return scope

    async def unconfined() -> str:
        return "everything"

    routes = Routes()
    routes.add("GET", "/new")(new)
    for need in (Need.READ, Need.WRITE):
        with pytest.raises(TypeError, match="must take a scope"):
            routes.add("GET", "/unconfined", need)(unconfined)
    monkeypatch.setattr(server_app, "ROUTES", routes)
    with httpx.Client(base_url=start(token=ADMIN).url, trust_env=False) as http:
        responses = [http.get("/new", headers=bearer(it)) for it in (ADMIN, OURS, READ_ONLY)]
    assert [it.status_code for it in responses] == [200, 403, 403]


def test_a_token_that_the_server_did_not_give_is_unauthorized(http, connect, monkeypatch):
    with pytest.raises(Unauthorized, match="make another"):
        connect(token=ctrlplane.scoped_token("ours", token="an earlier one")).list_agents()
    assert post(http, "/v1/search", OURS[:-5], {}).status_code == 401
    # These have a good checksum, but the secret of another scope or of a read-only token.
    for scope, real in [("theirs", OURS), ("ours", READ_ONLY)]:
        with monkeypatch.context() as patch:
            secret = tokens.grant_of(real).secret
            patch.setattr(tokens, "_scope_secret", lambda *_, secret=secret: secret)
            edited = tokens.make_scoped(ADMIN, scope)
        assert post(http, "/v1/search", edited, {}).status_code == 401


def test_a_request_never_runs_scrypt(http, monkeypatch):
    tokens._root_key.cache_clear()
    monkeypatch.delattr(hashlib, "scrypt")
    assert post(http, "/v1/search", OURS, {}).status_code == 200


def test_a_client_takes_the_tokens_scope(connect, monkeypatch):
    monkeypatch.setenv("MESHRDMA_TOKEN", OURS)
    assert connect().scope == connect(scope="ours").scope == "ours"
    with pytest.raises(ValueError, match="for scope 'ours', not 'default'"):
        connect(scope="default")
    for damaged in (OURS[:-1], OURS[:20] + OURS[21:], tokens.SCOPED_PREFIX, OURS + "é"):
        with pytest.raises(ValueError, match="cut short or altered"):
            connect(token=damaged)


def test_the_command_prints_a_token_that_the_other_commands_take(server, monkeypatch):
    monkeypatch.setenv("MESHRDMA_TOKEN", ADMIN)
    assert run("token", "--scope", "ours").output == f"{OURS}\n"
    assert run("token", "--scope", "ours", "--read-only").output == f"{READ_ONLY}\n"
    monkeypatch.setenv("MESHRDMA_TOKEN", READ_ONLY)
    for command in (["agents"], ["events"]):
        assert "in scope 'ours'" in run(*command, "--url", server.url).output
    assert run("topology", "status", "--url", server.url).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["token", "--scope", "ours"], "set MESHRDMA_TOKEN"),
        (["token", "--scope", "", "--token", ADMIN], "scope must not be empty"),
        (["token", "--scope", "ours", "--token", OURS], "cannot make tokens"),
        (["serve", "--port", "0", "--token", OURS], "cannot start with it"),
        (["agents", "--scope", "theirs", "--token", OURS], "for scope 'ours', not 'theirs'"),
    ],
)
def test_a_misused_token_is_a_one_line_error(arguments, message):
    result = run(*arguments)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1
    assert message in line
    assert OURS not in line
