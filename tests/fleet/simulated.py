"""Joins members that have no data plane, so that a test can show the status page a large fleet."""

from msgspec.structs import replace

from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import (
    Capabilities,
    Changes,
    Counters,
    Host,
    LinkFailure,
    LinkReport,
    Load,
    Nic,
    Port,
    Recent,
    Region,
    Report,
    Traffic,
)
from tests.control.support import record
from tests.support.waiting import DEADLINE

GIB = 2**30
# These names differ only in their middles.
PODS = [f"llama-70b-serving-decode-{index}-7d9f8c6b5d-worker-main" for index in range(60)]
HUB, SLOW, CUT_OFF = PODS[0], PODS[41], PODS[23]
STATUS = {"phase": "serving", "shards": [f"shard-{i:04}" for i in range(300)], "zone": "needle"}
REGIONS = 1200


def join(client, mine, changes=None):
    member = Membership(client, timeout=DEADLINE)
    member.join(mine, changes or Changes())
    return member


def full_mesh(client, size, *, cut_off):
    """Join `size` members, whose links are all up except those of the alias `cut_off`."""
    client.apply_topology({"links": [{"kind": "full-mesh"}]})
    aliases = [f"decode-{index}" for index in range(size)]
    down = LinkReport(None, "cannot be reached (timed out); check the firewall")
    for index, alias in enumerate(aliases):
        mine = record(alias, role="decode", rack=str(index // 8))
        member = join(client, replace(mine, transports=["local", "rdma"]))
        links = {
            other: down
            if cut_off in (alias, other)
            else LinkReport("local" if index // 8 == at // 8 else "rdma")
            for at, other in enumerate(aliases)
            if other != alias
        }
        member.heartbeat(Report(1, links=links))


def gpu_cluster(client):
    """Join PODS on eight hosts, each of which reads from HUB. Return the members by alias."""
    client.apply_topology({"links": [{"kind": "star", "to": {"role": "prefill"}}]})
    records = [_gpu_record(index) for index in range(len(PODS))]
    links = {alias: LinkReport("local" if i < 8 else "rdma") for i, alias in enumerate(PODS) if i}
    links[CUT_OFF] = LinkReport(None, "no rail works: mlx5_3 cannot reach mlx5_0")
    names = [f"kv/layer-{index:04}" for index in range(REGIONS)]
    regions = {it: Region(it, 2**26, "r", "cuda:0", "bfloat16", [2, 4096, 4096]) for it in names}
    parts = [{"number": number, "rank": 0, "world_size": 1} for number in (6, 7)]
    parts.append({"number": 8, "rank": 0, "world_size": 2, "group": "g"})
    changes = Changes(regions, announcements={"weights/policy": {"parts": parts}})
    members = {HUB: join(client, records[0], changes)}
    load = Load(1.5, 40 * GIB, 0, REGIONS, REGIONS * 2**26)
    members[HUB].heartbeat(Report(1, status=STATUS, load=load, links=links))
    for index, alias in list(enumerate(PODS))[1:]:
        offer = {"number": 7, "id": "7", "is_whole": True, "is_complete": index < 4}
        changes = Changes(announcements={"weight-offers/policy": offer} if index < 6 else {})
        members[alias] = join(client, records[index], changes)
        recent, errors, failures = Recent(index * GIB / 4, 0, 900, index * 1e-5, 0.001024), {}, []
        if alias == SLOW:
            recent, errors = Recent(2**20, 0, 4, 0.25, 1.048576), {"TransferTimeout": 12}
        elif alias == CUT_OFF:
            recent, errors = None, {"PeerUnavailable": 3}
            failures = [LinkFailure(1, HUB, "rdma", "retries ran out on the rail from mlx5_3")]
        report = Report(
            1,
            status={"phase": "serving"},
            load=Load(0.25),
            counters={"rdma": Counters(900, 0, GIB, 0, errors)},
            links={HUB: links[alias]},
            traffic={HUB: Traffic(members[HUB].run, GIB, 0, errors, recent)},
            failures=failures,
        )
        members[alias].heartbeat(report)
    return members


def _gpu_record(index):
    nics = [
        Nic(f"mlx5_{n}", "rdma", "AVAILABLE", [Port(1, "RoCE", "ACTIVE", 4096, gid=gid)], n // 2)
        for n in range(4)
        for gid in [f"::ffff:10.{n}.0.{index // 8}"]
    ]
    if PODS[index] == CUT_OFF:
        nics[3] = Nic("mlx5_3", "rdma", "UNAVAILABLE", [Port(1, "RoCE", "DOWN")], 1, "no carrier")
    return replace(
        record(PODS[index], role="decode" if index else "prefill", rack=f"r{index // 32}"),
        host=Host(f"10.0.0.{index // 8 + 1}", f"gpu-node-{index // 8}.cluster.local"),
        nics=nics,
        transports=["local", "rdma", "tcp"],
        capabilities=Capabilities(96, 2048 * GIB, ["NVIDIA H100 80GB HBM3"] * 8),
    )
