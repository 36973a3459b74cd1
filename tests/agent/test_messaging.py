"""Notifications, immediates and messages: flow control, cancelling, and the ends of links."""

import asyncio
import contextlib
import itertools
import os
import threading

import numpy as np
import pytest

import meshrdma
from meshrdma import AccessDenied, MeshError, PeerUnavailable, RegistrationError, TransferCancelled
from meshrdma._testing import Hooks
from tests.support.mesh import random_bytes
from tests.support.process import Process
from tests.support.waiting import DEADLINE, eventually

MIB = 2**20


@pytest.fixture
def sender(mesh):
    return mesh.agent("sender")


@pytest.fixture
def receiver(mesh):
    return mesh.agent("receiver")


def take(agent, count):
    return [agent.next_notification().wait(DEADLINE).payload for _ in range(count)]


def test_a_slow_receiver_holds_its_sender_back_and_loses_nothing(sender, receiver):
    sender.connect_to("receiver").wait(DEADLINE)
    payloads = [index.to_bytes(4) * 25_000 for index in range(200)]
    transfers = [sender.notify("receiver", payload) for payload in payloads]
    sender.send("receiver", b"other kinds still flow").wait(DEADLINE)
    assert 0 < sum(transfer.done() for transfer in transfers) < 50
    assert take(receiver, 200) == payloads
    assert not meshrdma.wait(transfers, DEADLINE)[1]
    assert receiver.poll_notifications() == []


def test_each_of_many_senders_keeps_its_order(mesh, receiver):
    count, senders = 20_000, [mesh.agent(f"sender-{index}") for index in range(2)]

    def flood(agent):
        for index in range(count):
            agent.notify("receiver", index.to_bytes(4))

    threads = [threading.Thread(target=flood, args=(agent,)) for agent in senders]
    for thread in threads:
        thread.start()
    seen = []
    eventually(lambda: seen.extend(receiver.poll_notifications()) or len(seen) >= 2 * count)
    for thread in threads:
        thread.join()
    for agent in senders:
        numbers = [int.from_bytes(payload) for peer, payload in seen if peer == agent.alias]
        assert numbers == list(range(count))


def test_a_notification_held_back_can_be_cancelled_and_one_that_has_left_cannot(sender, receiver):
    sender.connect_to("receiver").wait(DEADLINE)
    transfers = [sender.notify("receiver", bytes([index]) * MIB) for index in range(6)]
    assert not transfers[0].cancel()
    assert transfers[4].cancel()
    assert [payload[0] for payload in take(receiver, 5)] == [0, 1, 2, 3, 5]


def test_a_wait_that_timed_out_and_was_dropped_swallows_nothing(sender, receiver):
    with pytest.raises(TimeoutError, match="nothing has arrived"):
        receiver.next_notification().wait(0.01)
    served_but_never_seen = receiver.next_notification()
    for payload in (b"first", b"second"):
        sender.notify("receiver", payload).wait(DEADLINE)
    del served_but_never_seen
    assert take(receiver, 2) == [b"first", b"second"]


def test_a_notification_that_was_seen_never_comes_again(sender, receiver):
    arrival = receiver.next_notification()
    sender.notify("receiver", b"once")
    eventually(arrival.done)
    assert not arrival.cancel()
    del arrival
    assert receiver.poll_notifications() == []


def test_awaits_that_keep_timing_out_lose_no_notification(sender, receiver):
    async def collect():
        seen, seconds = [], itertools.cycle([0, 1e-5, 1e-4, 1e-3])
        while len(seen) < 300:
            sender.notify("receiver", next(numbers).to_bytes(4))
            try:
                async with asyncio.timeout(next(seconds)):
                    seen.append((await receiver.next_notification()).payload)
            except TimeoutError:
                continue
        return seen

    numbers = itertools.count()
    sender.connect_to("receiver").wait(DEADLINE)
    assert asyncio.run(collect()) == [index.to_bytes(4) for index in range(300)]


def test_a_receiver_may_exit_the_moment_it_has_the_notification(mesh, sender):
    for transport in ("tcp", "local") * 3:
        target = mesh.target(transports=[transport])
        target.begin(lambda it: (it.agent.next_notification().wait(), os._exit(0)))
        assert sender.notify(target.alias, b"stop").wait(DEADLINE) is None


def test_active_messages_survive_the_replacement_of_a_link(sender, receiver):
    waiting = receiver.imm_recv("sender")
    payloads = [bytes([index]) * MIB for index in range(8)]
    transfers = [sender.notify("receiver", payload) for payload in payloads]
    large = sender.send("receiver", random_bytes(2 * MIB, 0))
    assert sender.connect_to("receiver", transport="tcp").wait(DEADLINE).transport == "tcp"
    sender.write_with_imm("receiver", [], -7)
    assert (waiting.wait(DEADLINE), waiting.imm_data()) == (-7, -7)
    assert take(receiver, 8) == payloads
    assert receiver.recv("sender", buffer := bytearray(2 * MIB)).wait(DEADLINE) == 2 * MIB
    assert buffer == random_bytes(2 * MIB, 0).tobytes()
    assert [each.wait(DEADLINE) for each in (*transfers, large)] == [None] * 9


def test_waiting_for_a_message_has_no_deadline(mesh):
    receiver, sender = mesh.agent("receiver", timeout=0.3), mesh.agent("sender")
    receiver.connect_to("sender").wait(DEADLINE)
    arrival = receiver.recv("sender", bytearray(4))
    with pytest.raises(TimeoutError):
        arrival.wait(1)
    sender.send("receiver", b"late")
    assert arrival.wait(DEADLINE) == 4


def test_a_recv_waits_for_a_peer_that_has_yet_to_start(mesh, caplog):
    receiver = mesh.agent("receiver", timeout=0.3)
    early = receiver.recv("sender", bytearray(2))
    eventually(lambda: "check the spelling" in caplog.text)
    mesh.agent("sender").send("receiver", b"hi")
    assert early.wait(DEADLINE) == 2


def test_a_recv_from_a_peer_that_has_left_ends(mesh, sender):
    receiver = mesh.agent("receiver", timeout=0.3)
    sender.send("receiver", b"hi").wait(DEADLINE)
    sender.shutdown()
    eventually(lambda: not Hooks(receiver).peers())
    assert receiver.recv("sender", bytearray(2)).wait(DEADLINE) == 2
    assert isinstance(receiver.recv("sender", bytearray(2)).exception(DEADLINE), PeerUnavailable)


def test_sending_never_waits_for_a_link(mesh, sender):
    buffer = bytearray(b"small")
    transfers = [sender.notify("receiver", bytes([index])) for index in range(4)]
    transfers += [sender.send("receiver", data) for data in (bytes(2 * MIB), buffer)]
    assert transfers.pop(1).cancel()
    receiver = mesh.agent("receiver")
    assert take(receiver, 3) == [b"\0", b"\2", b"\3"]
    sizes = [receiver.recv("sender", bytearray(2 * MIB)).wait(DEADLINE) for _ in range(2)]
    assert sizes == [2 * MIB, 5]
    assert [each.wait(DEADLINE) for each in transfers] == [None] * 5


def test_notifications_to_an_absent_peer_fail_together(mesh):
    sender = mesh.agent("sender", timeout=0.5)
    transfers = [sender.notify("nobody", b"") for _ in range(100)]
    assert not meshrdma.wait(transfers, DEADLINE)[1]
    assert all("check the spelling" in str(each.exception()) for each in transfers)


def test_a_notification_goes_to_the_run_that_holds_the_alias_now(mesh, sender):
    for index in range(5):
        with mesh.agent("receiver") as receiver:
            sender.notify("receiver", bytes([index])).wait(DEADLINE)
            assert take(receiver, 1) == [bytes([index])]
        eventually(lambda: not (link := sender.query_connection("receiver")) or not link.transport)


@pytest.mark.parametrize("give_up", [lambda t: t.exception(0), lambda t: meshrdma.wait([t], 1e-4)])
def test_replacing_a_wait_that_timed_out_keeps_the_order(sender, receiver, give_up):
    arrival = receiver.next_notification()
    with contextlib.suppress(TimeoutError):
        give_up(arrival)
    for payload in (b"1", b"2", b"3"):
        sender.notify("receiver", payload).wait(DEADLINE)
    arrival = receiver.next_notification()
    assert [arrival.wait(DEADLINE).payload, *take(receiver, 2)] == [b"1", b"2", b"3"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_messages_that_nobody_saw_go_back_in_order(sender, receiver, order):
    arrivals = [receiver.recv("sender", bytearray(1)) for _ in order]
    for index in range(4):
        sender.send("receiver", bytes([index])).wait(DEADLINE)
    assert all(arrivals[index].cancel() for index in order)
    for index in range(4):
        receiver.recv("sender", buffer := bytearray(1)).wait(DEADLINE)
        assert buffer[0] == index


def test_a_large_recv_that_is_cancelled_under_way_keeps_its_message(mesh, receiver):
    target = mesh.target("sender", transports=["tcp"])
    target.run(lambda it: it.agent.send("receiver", random_bytes(2 * MIB, 0)) and None)
    target.run(lambda it: it.agent.send("receiver", b"next").wait(DEADLINE))
    target.freeze()
    arrival = receiver.recv("sender", buffer := bytearray(2 * MIB))
    eventually(lambda: Hooks(receiver).peers()["sender"].link.open_requests, "the lookup")
    assert arrival.cancel()
    target.thaw()
    assert isinstance(arrival.exception(DEADLINE), TransferCancelled)
    assert receiver.recv("sender", buffer).wait(DEADLINE) == 2 * MIB
    assert buffer == random_bytes(2 * MIB, 0).tobytes()


def test_large_messages_survive_links_that_keep_being_replaced(sender, receiver):
    buffer = bytearray(MIB + 1)
    for index in range(40):
        sent = sender.send("receiver", bytes([index]) * (MIB + 1))
        arrival = receiver.recv("sender", buffer)
        sender.connect_to("receiver", transport=("tcp", "local")[index % 2])
        assert (arrival.wait(DEADLINE), sent.wait(DEADLINE), buffer[-1]) == (MIB + 1, None, index)


@pytest.mark.parametrize("size", [8, 2 * MIB])
def test_a_cancelled_recv_takes_nothing(sender, receiver, size):
    cancelled = receiver.recv("sender", first := np.zeros(size, np.uint8))
    assert cancelled.cancel()
    assert isinstance(cancelled.exception(DEADLINE), TransferCancelled)
    sender.send("receiver", b"kept")
    assert receiver.recv("sender", bytearray(4)).wait(DEADLINE) == 4
    assert not first.any()


def test_a_cancelled_large_send_is_never_received(sender, receiver):
    large = sender.send("receiver", np.ones(2 * MIB, np.uint8))
    sender.send("receiver", b"next").wait(DEADLINE)
    assert large.cancel()
    assert isinstance(large.exception(DEADLINE), TransferCancelled)
    assert receiver.recv("sender", bytearray(2 * MIB)).wait(DEADLINE) == 4


def test_a_large_message_is_no_region_that_others_can_name(sender, receiver):
    large = sender.send("receiver", np.ones(2 * MIB, np.uint8))
    assert sender.list_mem_keys() == receiver.list_mem_keys("sender") == []
    receiver.recv("sender", bytearray(2 * MIB)).wait(DEADLINE)
    large.wait(DEADLINE)
    assert all(it.is_ending for it in Hooks(sender).regions())


@pytest.mark.parametrize("rows", [3, 3000])
def test_strided_tensors_send_and_receive_their_elements_alone(sender, receiver, rows):
    source = np.arange(rows * 400, dtype=np.int32).reshape(rows, 400)[::-1, ::2]
    for sent in (source, source[:2]):
        memory = np.zeros((400, rows), np.int32)
        expected = memory.copy()
        expected.T[: len(sent), 1::2] = sent
        sender.send("receiver", sent)
        assert receiver.recv("sender", memory.T[:, 1::2]).wait(DEADLINE) == sent.nbytes
        assert np.array_equal(memory, expected)


def test_pointers_work_as_in_dlslime(sender, receiver):
    source, landing = random_bytes(16, 0), np.zeros(16, np.uint8)
    with pytest.warns(UserWarning, match="offset=4") as caught:
        sender.send("receiver", (source[4:].ctypes.data, 4, 8))
    assert caught[0].filename == __file__
    receiver.recv("sender", (landing.ctypes.data, 0, 16)).wait(DEADLINE)
    assert landing.tobytes() == source[4:12].tobytes() + bytes(8)


def test_shutdown_and_disconnect_end_waits_and_run_their_callbacks(sender, receiver):
    receiver.connect_to("sender").wait(DEADLINE)
    from_sender = receiver.recv("sender", bytearray(2 * MIB))
    receiver.disconnect("sender")
    assert isinstance(from_sender.exception(DEADLINE), PeerUnavailable)

    receiver.connect_to("sender").wait(DEADLINE)
    pending = [
        receiver.next_notification(),
        receiver.recv("sender", bytearray(2 * MIB)),
        receiver.send("sender", bytes(2 * MIB)),
        receiver.remote_async("absent", "weights"),
    ]
    called = []
    for transfer in pending:
        transfer.add_done_callback(called.append)
    receiver.shutdown(flush=False)
    assert set(called) == set(pending)
    assert all(isinstance(transfer.exception(0), MeshError) for transfer in pending)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a.notify("receiver", "text"), TypeError, "encode it"),
        (lambda a: a.notify("receiver", bytes(MIB + 1)), ValueError, "use send"),
        (lambda a: a.notify("sender", b""), ValueError, "itself"),
        (lambda a: a.write_with_imm("receiver", [], 2**32), ValueError, "imm_data"),
        (lambda a: a.send("receiver", 5), TypeError, "not a tensor"),
        (lambda a: a.send("receiver", (1, 2)), TypeError, "ptr, offset, length"),
        (lambda a: a.send("receiver", [np.zeros(1)] * 3), TypeError, "one tensor"),
        (lambda a: a.send("receiver", (8, 0, 8)), RegistrationError, "mapped"),
        (lambda a: a.recv("receiver", b"immutable"), AccessDenied, "read-only"),
        (lambda a: a.imm_recv("receiver").imm_data(), ValueError, "call wait"),
        (lambda a: a.notify("receiver", b"").imm_data(), TypeError, "imm_recv"),
    ],
)
def test_bad_arguments(sender, receiver, call, error, message):
    with pytest.raises(error, match=message):
        call(sender)


def test_a_notification_that_is_done_can_be_polled_at_once(mesh):
    """On one core, the acknowledgement wakes the sender before the receiver takes another step."""

    def exchange(it, url, scope):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        sender, receiver = (meshrdma.start_peer_agent(url, scope=scope) for _ in range(2))
        counts = set()
        for _ in range(3000):
            sender.notify(receiver.alias, b"").wait(DEADLINE)
            counts.add(len(receiver.poll_notifications()))
        return counts

    process = Process()
    mesh.callback(process.kill)
    assert process.run(exchange, mesh.url, mesh.scope) == {1}
