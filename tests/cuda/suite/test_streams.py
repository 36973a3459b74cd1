"""A transfer starts after the work on its stream, and nothing else waits for that."""

import numpy as np
import pytest

from meshrdma import MeshError, PeerUnavailable, StaleRegion, TransferCancelled, weights
from tests.cuda import driver
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE, eventually

COUNT = 20_000


class Production:
    """An array of zeros, which `start` has a stream overwrite with `expected`."""

    def __init__(self, count=COUNT, seed=7):
        self.expected = numbers(count, seed)
        self.array, self._source = driver.Array(self.expected * 0), driver.Array(self.expected)

    def start(self, stream):
        stream.copy(self.array.address, self._source.address, self.array.nbytes)


def complete_another_transfer(ends):
    """Show that the link works, and give a transfer that wrongly started the time to finish."""
    assert ends.register_there(numbers(COUNT, 9), "other", device=None).read().wait(DEADLINE).any()


@pytest.mark.parametrize("given_as", ["object", "handle", "default"])
def test_a_write_carries_what_its_stream_produces(ends, given_as):
    made, remote = Production(), ends.register_there(numbers(COUNT, 1))
    stream = driver.Stream(is_default=given_as == "default")
    argument = {"object": stream, "handle": stream.cuda_stream, "default": None}[given_as]
    with stream.held():
        made.start(stream)
        transfer = remote.write(made.array, stream=argument)
        complete_another_transfer(ends)
        assert not transfer.done()
    transfer.wait(DEADLINE)
    assert np.array_equal(ends.contents(), made.expected)


def test_every_byte_level_call_takes_a_stream(ends):
    made, agent, peer = Production(), ends.agent, ends.peer
    ends.register_there(np.zeros(4 * COUNT, np.int32))
    size, here = made.array.nbytes, agent.register_tensor("here", made.array)
    there = agent.get_handle("there", peer)
    with driver.Stream().held() as stream:
        made.start(stream)
        transfers = [
            agent.write(peer, [(here, there, 0, 0, size)], stream),
            agent.write(peer, [("here", "there", 0, size, size)], stream),
            agent.write_with_imm(peer, [(here, there, 2 * size, 0, size)], 5, stream),
            agent.write_many(
                here,
                there,
                local_offsets=[0],
                remote_offsets=[3 * size],
                lengths=size,
                stream=stream,
            ),
        ]
        complete_another_transfer(ends)
        assert not any(transfer.done() for transfer in transfers)
    for transfer in transfers:
        transfer.wait(DEADLINE)
    assert np.array_equal(ends.contents(), np.tile(made.expected, 4))


def test_a_read_lands_after_the_earlier_work_and_is_there_when_done(ends):
    made, contents = Production(), numbers(COUNT, 1)
    remote = ends.register_there(contents)
    with driver.Stream().held() as stream:
        made.start(stream)
        transfer = remote.read(made.array, stream=stream)
        complete_another_transfer(ends)
    transfer.wait(DEADLINE)
    stream.finish()
    assert np.array_equal(driver.download(made.array), contents)


def test_work_queued_after_the_call_is_not_waited_for(ends):
    made, remote, stream = Production(), ends.register_there(numbers(COUNT, 1)), driver.Stream()
    with stream.held():
        made.start(stream)
        transfer = remote.write(made.array, stream=stream)
        later = stream.held()
        later.__enter__()
    try:
        transfer.wait(DEADLINE)
    finally:
        later.__exit__(None, None, None)
    assert np.array_equal(ends.contents(), made.expected)


def test_host_memory_can_wait_for_a_stream(ends):
    source, remote = np.zeros(COUNT, np.int32), ends.register_there(numbers(COUNT, 1), device=None)
    with driver.Stream().held() as stream:
        transfer = remote.write(source, stream=stream)
        complete_another_transfer(ends)
        source[:] = 3
    transfer.wait(DEADLINE)
    assert (ends.contents() == 3).all()


def test_for_host_memory_a_default_stream_is_that_of_the_current_device(ends):
    remote, device = ends.register_there(numbers(COUNT, 1), device=None), driver.device_count() - 1
    with driver.Stream(device, is_default=True).held():
        remote.read(stream=0).wait(DEADLINE)
        with driver.current(device):
            transfer = remote.read(stream=0)
        complete_another_transfer(ends)
        assert not transfer.done()
    assert np.array_equal(transfer.wait(DEADLINE), numbers(COUNT, 1))


def test_an_array_that_names_its_stream_is_sent_as_that_leaves_it(ends):
    made, remote, stream = Production(), ends.register_there(numbers(COUNT, 1)), driver.Stream()
    made.start(stream)
    made.array.__cuda_array_interface__["stream"] = stream.cuda_stream
    remote.write(made.array).wait(DEADLINE)
    assert np.array_equal(ends.contents(), made.expected)


def test_notifications_keep_their_order_behind_a_stream(ends):
    made, remote = Production(), ends.register_there(numbers(COUNT, 1))
    with driver.Stream().held() as stream:
        remote.write(made.array, stream=stream, notify=b"first")
        last = ends.agent.notify(ends.peer, b"second")
        complete_another_transfer(ends)
    last.wait(DEADLINE)
    arrived = ends.target.run(lambda it: [each.payload for each in it.agent.poll_notifications()])
    assert arrived == [b"first", b"second"]


@pytest.mark.parametrize("count", [10, 400_000])
def test_messages_wait_for_their_streams_and_keep_their_order(ends, count):
    made, agent, me = Production(count), ends.agent, ends.agent.alias

    def echo(it):
        first, second = driver.Array(np.zeros(count, np.int32)), bytearray(5)
        sizes = [it.agent.recv(me, buffer).wait(DEADLINE) for buffer in (first, second)]
        it.agent.send(me, first).wait(DEADLINE)
        return sizes, second

    spoiler, sending, receiving = Production(count, seed=8), driver.Stream(), driver.Stream()
    with receiving.held():
        spoiler.start(receiving)
        received = agent.recv(ends.peer, spoiler.array, receiving)
        with sending.held():
            made.start(sending)
            sent = agent.send(ends.peer, made.array, sending)
            agent.send(ends.peer, b"after")
            complete_another_transfer(ends)
            assert not sent.done()
        ends.target.begin(echo)
        sent.wait(DEADLINE)
        assert not received.done()
    assert received.wait(DEADLINE) == 4 * count
    assert ends.target.finish() == ([4 * count, 5], b"after")
    receiving.finish()
    assert np.array_equal(driver.download(spoiler.array), made.expected)


@pytest.mark.parametrize(
    ("end_it", "error"),
    [
        pytest.param(lambda ends, transfer: transfer.cancel(), TransferCancelled, id="cancel"),
        pytest.param(
            lambda ends, _: ends.agent.unregister_memory_region("here"), StaleRegion, id="here"
        ),
        pytest.param(lambda ends, _: ends.target.kill(), PeerUnavailable, id="kill"),
        pytest.param(lambda ends, _: ends.agent.disconnect(ends.peer), PeerUnavailable, id="leave"),
        pytest.param(lambda ends, _: ends.agent.shutdown(), MeshError, id="shutdown"),
    ],
)
def test_a_transfer_can_end_while_its_stream_is_stuck(ends, end_it, error):
    made = Production()
    ends.register_there(numbers(COUNT, 1))
    ends.agent.register_tensor("here", made.array)
    with driver.Stream().held() as stream:
        transfer = ends.agent.read(ends.peer, [("here", "there", 0, 0, COUNT)], stream)
        end_it(ends, transfer)
        assert isinstance(transfer.exception(DEADLINE), error)
        eventually(lambda: driver.IS_REAL or not driver.count("events"), "the event's release")
    assert not driver.download(made.array).any()


@pytest.mark.parametrize("copy", [True, False])
def test_weights_go_from_device_to_device_after_the_current_stream(ends, copy):
    made, stream = Production(), driver.Stream(is_default=True)
    small = numbers(12, 3).reshape(3, 4)
    made.start(stream)
    state = {"large": made.array, "small": driver.Array(small), "host": small}
    weights.publish(ends.agent, "model", state, version=1, copy=copy).wait(DEADLINE)

    def pull(it):
        shapes = {"large": COUNT, "small": (3, 4), "host": (3, 4)}
        into = {key: driver.Array(np.zeros(shape, np.int32)) for key, shape in shapes.items()}
        weights.pull(it.agent, "model", into=into, verify=True)
        return [driver.download(array) for array in into.values()]

    for pulled, expected in zip(ends.target.run(pull), [made.expected, small, small], strict=True):
        assert np.array_equal(pulled, expected)
