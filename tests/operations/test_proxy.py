"""The control plane behind a real nginx with its default settings."""

import asyncio
import contextlib
import queue
import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import pytest

import ctrlplane
from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import Changes, LinkReport, Report
from ctrlplane._schema.uploads import MAX_PART_BYTES, UPLOAD_HEADER, Part
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.http import streaming
from ctrlplane._server.services import uploads
from ctrlplane._server.settings import Settings
from tests.control.support import record, regions
from tests.operations.nginx import nginx
from tests.support.etcd import Etcd
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually

NAMES = [f"{number:05}.{'layer.' * 100}" for number in range(2500)]  # 3 MiB as JSON


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def serve(stack, **settings):
    return stack.enter_context(ServerThread(Settings(lease=60, **settings))).url


def behind_nginx(stack, *urls, settings=""):
    proxy = stack.enter_context(nginx(*(urls or [serve(stack)]), settings=settings))
    return stack.enter_context(ctrlplane.Client(proxy))


def announced(client):
    return client._announcements("weights", None, 0).by_peer


def joined(client, changes):
    member = Membership(client, timeout=DEADLINE)
    member.join(record("owner"), changes)
    return member


def test_agents_hear_of_peers_and_commands(stack):
    url = behind_nginx(stack).url
    mesh, seen = stack.enter_context(Mesh(url)), queue.SimpleQueue()
    client = stack.enter_context(ctrlplane.Client(url, mesh.scope))
    early = mesh.agent("early")
    early.on_peer(lambda alias, what: seen.put(alias))
    early.on_command("echo", lambda command: command.args)
    connection = early.connect_to("late")
    args = {"text": "x" * 500_000}
    assert client.submit("echo", args, to="early").result(DEADLINE) == args
    mesh.agent("late")
    connection.wait(DEADLINE)
    assert seen.get(timeout=DEADLINE) == "late"


def test_a_watch_outlasts_the_read_timeout_whatever_the_lease(stack, monkeypatch):
    monkeypatch.setattr(streaming, "_LONGEST_SILENCE", streaming._LONGEST_SILENCE / 100)
    client = behind_nginx(stack, settings="proxy_read_timeout 600ms;")  # a hundredth of the default
    watch = joined(client, Changes()).watch(everyone=True)
    threads = stack.enter_context(ThreadPoolExecutor())
    stack.callback(watch.close)
    assert next(watch).snapshot
    batch = threads.submit(next, watch)
    with pytest.raises(TimeoutError):
        batch.result(1)
    Membership(client, timeout=DEADLINE).join(record("late"), Changes())
    assert [view.alias for view in batch.result(DEADLINE).views] == ["late"]


@pytest.mark.parametrize("settings", ["", "client_max_body_size 64k; lingering_close off;"])
def test_large_requests_pass_the_body_limit(stack, settings):
    client = behind_nginx(stack, settings=settings)
    member = joined(client, regions(*NAMES))
    assert client.get_resource("owner")["memory_keys"] == NAMES

    member.update(Changes(regions=dict.fromkeys(NAMES[1:])))
    assert client.get_resource("owner")["memory_keys"] == NAMES[:1]

    links = {f"peer-{number}": LinkReport(reason="x" * 500) for number in range(3000)}
    member.heartbeat(Report(serial=1, status={"step": 7}, links=links))
    assert client.get_resource("owner")["status"] == {"step": 7}

    args = ["x" * 500_000]
    assert client.submit("echo", args).state == "pending"


def test_no_part_of_a_request_is_seen_before_the_rest(stack, monkeypatch):
    client = behind_nginx(stack, url := serve(stack))
    member, seen, keep = joined(client, Changes()), [], uploads.keep
    reader = stack.enter_context(ctrlplane.Client(url))

    def look():
        return reader.get_resource("owner")["memory_keys"], announced(reader)

    async def keep_and_look(*arguments):
        await keep(*arguments)
        seen.append(await asyncio.to_thread(look))

    monkeypatch.setattr(uploads, "keep", keep_and_look)
    member.update(Changes(regions(*NAMES).regions, announcements={"weights": 1}))
    assert len(seen) > 2
    assert all(each == ([], {}) for each in seen)
    assert look() == (NAMES, {"owner": 1})


def test_an_agent_joins_a_restarted_server_with_everything(stack):
    first = stack.enter_context(ServerThread(Settings()))
    client = behind_nginx(stack, first.url)
    agent = stack.enter_context(Mesh(client.url)).agent("owner", scope="default")
    agent.register_tensors({name: bytearray(1) for name in NAMES})
    agent.announce("weights", 1)
    first.close()
    serve(stack, port=int(first.url.rpartition(":")[2]))
    eventually(lambda: announced(client), "the new join")
    assert client.get_resource("owner")["memory_keys"] == NAMES


def test_the_parts_may_reach_different_replicas_on_etcd(stack):
    store = stack.enter_context(Etcd()).url()
    client = behind_nginx(stack, serve(stack, store=store), serve(stack, store=store))
    joined(client, regions(*NAMES[:1000]))
    assert client.get_resource("owner")["memory_keys"] == NAMES[:1000]


def test_limits_that_nothing_can_pass_are_named(stack):
    client = behind_nginx(stack, settings="client_max_body_size 1k; proxy_read_timeout 100ms;")
    with pytest.raises(ctrlplane.ControlPlaneError, match="client_max_body_size"):
        client.submit("echo", ["x" * 100_000])
    with pytest.raises(ctrlplane.ControlPlaneError, match=r"HTTP 504.*proxy_read_timeout"):
        client.list_agents(at_least=1, timeout=DEADLINE)


def test_a_watch_that_is_buffered_all_the_same_is_named(stack, caplog):
    def join_through_two(inner_settings):
        inner = behind_nginx(stack, settings=inner_settings)
        return joined(behind_nginx(stack, inner.url), Changes())

    member = join_through_two("proxy_pass_header X-Accel-Buffering;")
    assert next(member.watch(everyone=True)).snapshot
    member = join_through_two("")
    member._timeout = 0.2
    for _ in range(2):
        with pytest.raises(ctrlplane.ControlPlaneError):
            next(member.watch(everyone=True))
    assert caplog.text.count("proxy_buffering") == 1


def test_bad_uploads_are_refused(stack, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 100)
    http = stack.enter_context(httpx.Client(base_url=serve(stack), trust_env=False))

    def keep(*part):
        return http.post("/v1/part", content=msgspec.json.encode(Part(*part))).status_code

    def finish(label):
        return http.post("/v1/search", content=b"{", headers={UPLOAD_HEADER: label}).status_code

    one, other = secrets.token_hex(16), secrets.token_hex(16)
    assert keep("../fleet", 1, b"}") == finish("../fleet 1") == 400
    assert keep(one, 1, bytes(MAX_PART_BYTES + 1)) == 400
    assert keep(one, 2, b"}") == 409
    assert keep(one, 1, b"}") == 200
    assert keep(one, 2, bytes(100)) == 400
    assert finish(f"{one} 2") == 409

    assert keep(other, 1, b"}") == finish(f"{other} 1") == 200
    assert finish(f"{other} 1") == 409  # Its parts have been deleted.
