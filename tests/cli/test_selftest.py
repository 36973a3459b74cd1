"""`meshrdma selftest` on this host. tests/rdma/guest has its rails."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import subprocess
from types import SimpleNamespace

import pytest

import ctrlplane
import meshrdma
from meshrdma._cli import children
from meshrdma._cli.doctor.host import Check
from meshrdma._cli.selftest import checks, command, hosts, inventory, report, routes
from meshrdma._cli.selftest.buffers import HOST, Buffer, Window
from meshrdma._cli.selftest.hosts import ThisHost
from meshrdma._cli.selftest.inventory import Inventory, RdmaNic
from meshrdma._cli.selftest.runner import Runner
from meshrdma._cli.selftest.target import AgentOptions
from meshrdma._testing import Hooks
from tests.cli import gpus
from tests.cli.support import MESHRDMA, TIMEOUT, report_of
from tests.faults.network import Network
from tests.support.waiting import DEADLINE, eventually

EVERY_CHECK = [check.__name__ for check in checks.ALL]
SIZE = 128 << 10


@pytest.mark.slow
def test_every_path_of_a_host_with_gpus_passes(tmp_path, monkeypatch):
    for name, value in gpus.variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    rows = report_of("selftest", "--quick")["rows"]
    found = {(row["link"], row["local_memory"], row["remote_memory"]): row for row in rows}
    for key, path in {
        ("local", "host", "host"): "host",
        ("local", "agent.empty", "agent.empty"): "host",
        ("local", "cuda:0", "cuda:0"): "cuda-ipc",
        ("local", "host", "cuda:0"): "staged",
        ("local, one process", "cuda:0", "cuda:0"): "cuda-direct",
        ("tcp", "cuda:0", "host"): "staged",
        ("tcp, encrypted", "cuda:0", "cuda:0"): "staged",
    }.items():
        assert (found[key]["passed"], found[key]["paths"]) == (EVERY_CHECK, [path]), key
    assert found["local", "cuda:1", "cuda:2"]["bytes_per_second"].keys() == {"read", "write"}


@pytest.mark.system
def test_a_pair_of_hosts_needs_only_the_printed_line_and_reports_no_secret():
    def on(host, *words):
        return ["nsenter", f"--net=/proc/{host.pid}/ns/net", *words]

    with Network() as network:
        one, other = network.bare_host(), network.bare_host()
        one.ip(f"link add eth0 type veth peer name eth0 netns {other.pid}")
        for number, host in enumerate((one, other), 1):
            host.ip(f"address add 192.0.2.{number}/24 dev eth0", "link set eth0 up")
        serve = on(one, *MESHRDMA, "selftest", "--serve")
        server = network.enter_context(subprocess.Popen(serve, stdout=subprocess.PIPE, text=True))
        network.callback(server.kill)
        setting, _, _, contact = server.stdout.readline().split()[-4:]
        check = on(other, "env", setting, *MESHRDMA, "selftest", contact, "--quick", "--json")
        done = subprocess.run(check, capture_output=True, text=True, timeout=TIMEOUT)
        server.terminate()
        assert server.wait(DEADLINE) == 0
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    (row,) = [row for row in found["rows"] if row["link"] == "tcp"]
    assert (row["passed"], row["rails"]) == (EVERY_CHECK, [["eth0", "eth0"]])
    assert row["nominal_bytes_per_second"] == 10e9 / 8  # A veth says so.
    assert found["hosts"].keys() == {"this host", "the peer"}
    for secret in (setting.partition("=")[2], "mesh~"):
        assert secret not in done.stdout + done.stderr


def hang(ends):
    os.kill(os.getpid(), signal.SIGSTOP)


def crash(ends):
    os.kill(os.getpid(), signal.SIGKILL)


def stray_byte(ends):
    ends.allocate()
    ends.local.view(Window())[2, 0] ^= 1
    ends.move("read", Window(end_row=2))


def short_write(ends):
    ends.allocate()
    ends.mover("write", Window(end_row=1))().wait()
    ends.compare("write", Window(end_row=2))


class ImpatientWithHangs(Runner):
    """Only the check that hangs has a short deadline, so that a busy machine fails no other."""

    def _call(self, route, memories, check):
        self._effort = dataclasses.replace(self._effort, timeout=0.1 if check is hang else DEADLINE)
        return super()._call(route, memories, check)


def test_a_check_that_hangs_crashes_or_finds_a_wrong_byte_stops_no_other(capsys):
    here, options = Inventory(), AgentOptions("tcp", DEADLINE, host="127.0.0.1")
    there, route = ThisHost(here, options), routes.Route("tcp", "tcp", [(HOST, HOST)])
    runner = ImpatientWithHangs(here, there, options, checks.Effort(SIZE, 0, DEADLINE))
    try:
        every = [hang, crash, stray_byte, short_write, checks.strided]
        (row,) = runner.run(route, runner.link(route), every)
    finally:
        runner.stop()
        there.stop_target()
    assert row.passed == ["strided"]
    assert "did not answer" in row.failures["hang"]
    assert "died of signal 9" in row.failures["crash"]
    assert "after a write" in row.failures["short_write"]
    result = report.Report({}, [row], SIZE, 1.0)
    assert result.failure() == "the self-test failed on tcp (host to host)"
    report.show(result)
    assert (
        f"FAILED tcp (host to host), stray_byte: after a read, 1 of {SIZE} bytes are wrong, "
        "and the first, at offset 16384"
    ) in capsys.readouterr().out


def test_only_a_refusal_skips_a_link_that_need_not_work(monkeypatch):
    here, options = Inventory(), AgentOptions("tcp", DEADLINE, host="127.0.0.1")
    there = ThisHost(here, options)
    route = routes.Route("tcp", "tcp", [(HOST, HOST)], is_optional=True)
    runner = Runner(here, there, options, checks.Effort(SIZE, 0, DEADLINE))
    try:
        monkeypatch.setattr(there, "start_target", lambda _: ThisHost.start_target(there, "local"))
        (refused,) = runner.run(route, runner.link(route))
        monkeypatch.setattr(there, "start_target", crash_at_start)
        (broken,) = runner.run(route, runner.link(route))
    finally:
        runner.stop()
        there.stop_target()
    assert refused.skipped.startswith("TransportUnavailable")
    assert not refused.failures
    assert broken.failures == {"link": "the target died of signal 11"}


def crash_at_start(transport):
    raise children.ChildDied("the target died of signal 11")


def test_nics_that_only_one_host_can_use_get_a_row():
    there = SimpleNamespace(inventory=host_with(2))
    (row,) = Runner(host_with(1, 0), there, None, None).run_all(["rdma"])
    assert (row.link, row.skipped) == ("rdma", "the peer has no usable RDMA NIC")


def test_a_run_that_ends_in_the_middle_of_a_request_is_no_failure_of_the_serving_host():
    def start_target(transport):
        first.shutdown(flush=False)
        eventually(lambda: not getattr(Hooks(server).peers().get(first.alias), "link", None))
        return "a contact"

    options = AgentOptions("tcp", DEADLINE, host="127.0.0.1")
    with options.start() as first, options.start() as second, options.start() as server:
        hosts.start_serving(
            server, SimpleNamespace(inventory=Inventory("7"), start_target=start_target)
        )
        with pytest.raises(meshrdma.MeshError):
            hosts.OtherHost(first, server.contact, DEADLINE).start_target("tcp")
        assert hosts.OtherHost(second, server.contact, DEADLINE).inventory.boot_id == "7"


def test_a_child_that_is_stuck_in_a_driver_does_not_hold_up_the_exit(monkeypatch):
    child = children.Child("stuck", contextlib.nullcontext)
    child.call(str)
    os.kill(child.pid, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(os, "kill", lambda *_: None)  # No signal ends such a process.
            child.kill(0)
        # The interpreter's exit waits for each of these, before it flushes the report.
        assert child.pid not in [it.pid for it in multiprocessing.active_children()]
    finally:
        child.kill()


def test_ctrl_c_keeps_what_has_been_found(monkeypatch):
    def run_all(self, only):
        yield report.Row("tcp", passed=["read"])
        raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "run_all", run_all)
    result = command.run(None, None, [], DEADLINE, is_quick=True)
    assert result.rows[0].passed == ["read"]
    assert result.failure() == "the self-test failed on the remaining links"


def test_a_buffer_that_no_transfer_has_touched_is_wrong():
    assert "bytes are wrong" in Buffer(None, None, HOST, SIZE, 1).difference(2, Window())


def test_secrets_in_messages_and_settings_stay_out_of_the_report(monkeypatch):
    token = "a+secret(word"
    scoped = ctrlplane.scoped_token("team", token=token)
    with meshrdma.start_direct_agent(token=scoped, host="127.0.0.1") as agent:
        leak = f"{token}, {scoped} and {agent.contact} failed"
    row = report.Row("tcp", failures={"read": leak}, skipped=leak, note=leak)
    dirty = report.Report({"the peer": [Check("cuda", "failed", leak, leak)]}, [row], SIZE, 1.0)
    assert repr(dirty.without_secrets(token)) == repr(dirty).replace(
        leak, "[removed], [removed] and [removed] failed"
    )
    for name, value in {"TOKEN": "1234", "CTRL_URL": "http://a:b@c", "GID_INDEX": "3"}.items():
        monkeypatch.setenv(f"MESHRDMA_{name}", value)
    settings = inventory._settings()
    assert "MESHRDMA_GID_INDEX=3" in settings
    assert "TOKEN" not in settings
    assert "CTRL_URL" not in settings


def host_with(number, *subnets, gpus=0):
    nics = [
        RdmaNic(f"mlx5_{i}", f"::ffff:10.0.{subnet}.{number}", [f"10.0.{subnet}.0/24"])
        for i, subnet in enumerate(subnets)
    ]
    speeds = {nic.name: 400e9 / number for nic in nics}
    return Inventory(str(number), [], nics, [f"cuda:{i}" for i in range(gpus)], speeds)


def test_a_nic_that_the_link_left_out_must_work_if_it_shares_a_network():
    here, there = host_with(1, 0, 1, 2, gpus=3), host_with(2, 0, 1, 9, gpus=3)
    in_use = [("mlx5_0", "mlx5_0")]
    found = routes.for_rails(here, there, in_use)
    assert [(route.name, route.is_optional, route.memories[-1][0]) for route in found] == [
        ("rdma mlx5_0 to mlx5_0", False, "cuda:0"),
        ("rdma mlx5_1 to mlx5_1", False, "cuda:1"),
        ("rdma mlx5_2 to mlx5_2", True, "cuda:2"),
    ]
    assert routes.nominal_rate(here, there, [route.rail for route in found]) == 3 * 200e9 / 8


def test_every_gpu_of_the_larger_host_is_reached():
    *_, rdma = routes.for_transports(host_with(1, 0, gpus=2), host_with(2, 0, gpus=8))
    assert {theirs for _, theirs in rdma.memories} == {HOST, *(f"cuda:{i}" for i in range(8))}


def test_a_peer_that_is_no_contact_is_told_how_to_get_one():
    with pytest.raises(ValueError, match="selftest --serve"):
        command.run("node-7", None, [], DEADLINE, is_quick=True)
