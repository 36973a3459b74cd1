"""Programs for DLSlime's `PeerAgent`. Each returns what it saw, as JSON.

`python programs.py MODULE URL NAME...` runs them with that module as DLSlime. They use tcp,
since DLSlime has no other transport without an RDMA device.
"""

import contextlib
import importlib
import json
import sys
import time

import numpy as np

TCP = {"transport": "tcp", "local_host": "127.0.0.1"}


def outcome(call, *arguments, **named):
    try:
        return call(*arguments, **named)
    except (TimeoutError, RuntimeError, ValueError, TypeError) as error:
        kinds = TimeoutError, RuntimeError, ValueError, TypeError
        return next(kind.__name__ for kind in kinds if isinstance(error, kind))


@contextlib.contextmanager
def pair(slime, url, scope):
    with (
        slime.PeerAgent(ctrl_url=url, alias="a", scope=scope) as a,
        slime.start_peer_agent(url, "b", None, scope) as b,
    ):
        yield a, b


def link(a, b):
    ours, theirs = a.connect_to(peer_alias="b", **TCP), b.connect_to("a", **TCP)
    theirs.wait(timeout=20)
    return ours.wait(timeout=20)


def register(agent, name, array):
    return agent.register_memory_region(
        mr_name=name, ptr=array.ctypes.data, offset=0, length=array.nbytes
    )


def discovery(slime, url):
    with pair(slime, url, "discovery") as (a, b), slime.PeerAgent(url, scope="other") as stranger:
        register(b, "kv", kv := np.zeros(8))
        register(b, "aux", kv)
        return {
            "aliases": [a.alias, b.alias, bool(stranger.alias)],
            "url": a.ctrl_url == url,
            "agents": [a.list_agents(), stranger.list_agents() == [stranger.alias]],
            "own keys": b.list_mem_keys(peer_alias=None),
            "address": a.get_resource(peer_alias="b")["host"]["address"],
            "unknown": [a.get_resource(peer_alias="c"), a.list_mem_keys(peer_alias="c")],
            "no region": a.get_mr_info(peer_alias="b", mr_name="none", validate_cache=True),
            "unregistered": [b.unregister_memory_region(mr_name="aux"), b.list_mem_keys()],
            "taken": outcome(slime.PeerAgent, url, "a", None, "discovery"),
            "nics": slime.available_nic(),
        }


def connections(slime, url):
    with pair(slime, url, "connections") as (a, b):
        before = [a.get_connections(), a.query_connection(peer_alias="b")]
        conn = link(a, b)
        again = a.connect_to("b", None, None, 1, 1, "1Gbps", "TCP", "127.0.0.1", 0).wait()
        found = a.query_connection("b", local_nic=conn.local_nic, remote_nic=conn.remote_nic)
        return {
            "before": before,
            "state": [conn.peer_alias, conn.state, conn.is_connected(), conn.transport],
            "reason": conn.selection_reason,
            "id": [type(conn.conn_id).__name__, again.conn_id == conn.conn_id == found.conn_id],
            "listed": a.get_connections()["b"][conn.conn_id].peer_alias,
            "other nic": a.query_connection("b", local_nic="mlx5_9"),
            "itself": outcome(a.connect_to, "a", **TCP),
            "bad transport": outcome(a.connect_to, "b", transport="pigeon"),
            "nvlink": outcome(a.connect_to, "b", transport="nvlink"),
            "bad sync": outcome(conn.sync_memory_regions, timeout=0),
            "absent": outcome(a.connect_to("c", **TCP).wait, timeout=0.2),
        }


def messages(slime, url):
    with pair(slime, url, "messages") as (a, b):
        conn = link(a, b)
        out, into = np.arange(16, dtype=np.uint8), np.zeros(16, np.uint8)
        chunk = out.ctypes.data, 0, 16
        receive = b.recv(peer_alias="a", chunk=(into.ctypes.data, 0, 16), stream=None)
        a.send(peer_alias="b", chunk=chunk, local_nic=conn.local_nic).wait()
        receive.wait()
        return {
            "received": into.tolist(),
            "other nic": outcome(a.send, "b", chunk, remote_nic="mlx5_9"),
        }


def handles(agent, conn, array):
    """Over tcp, only DLSlime's raw endpoint gives handles."""
    if not hasattr(conn, "endpoint"):
        return agent.get_handle(mr_name="x"), agent.get_handle(mr_name="x", peer_alias="b")
    return (
        conn.endpoint.register_memory_region("again", array.ctypes.data, 0, array.nbytes),
        conn.endpoint.register_remote_memory_region("x", conn.peer_endpoint_info["mr_info"]["x"]),
    )


def one_sided(slime, url):
    with pair(slime, url, "one-sided") as (a, b):
        ours, theirs = np.zeros(16, np.uint8), np.arange(16, dtype=np.uint8)
        register(a, "x", ours)
        register(b, "x", theirs)
        conn = link(a, b)
        local, remote = handles(a, conn, ours)
        a.read(peer_alias="b", assign=[(local, remote, 8, 2, 4)], local_nic=conn.local_nic).wait()
        a.write("b", [(local, remote, 0, 3, 2)], None, remote_nic=conn.remote_nic).wait()
        deadline = time.monotonic() + 20  # DLSlime's tcp write is done once it has been sent.
        while not theirs[1] > 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        return {"ours": ours.tolist(), "theirs": theirs.tolist()}


def shapes(slime, url):
    """These are the results for which `meshrdma` itself has shapes of its own."""
    with pair(slime, url, "shapes") as (a, b):
        out, into = np.arange(16, dtype=np.uint8), np.zeros(16, np.uint8)
        handle, resource = register(a, "x", out), a.get_resource("b")
        link(a, b)
        receive = b.recv("a", (into.ctypes.data, 2, 4))
        early = receive.wait_for(timeout_seconds=0.01)
        return {
            "statuses": [early, a.send("b", (out.ctypes.data, 8, 4)).wait(), receive.wait_for(20)],
            "received": into.tolist(),
            "handle": type(handle).__name__,
            "unknown region": a.unregister_memory_region("none"),
            "resource": {key: type(value).__name__ for key, value in resource.items()},
            "host": resource["host"],
        }


if __name__ == "__main__":
    module, url, *names = sys.argv[1:]
    seen = {name: globals()[name](importlib.import_module(module), url) for name in names}
    print(json.dumps(seen))
