"""Tensors between real Ray actors on one host."""

import contextlib
import os
import time
import weakref

import psutil
import pytest
import ray
import torch
from ray.experimental import set_target_device_for_ref, set_target_for_ref, wait_tensor_freed

import meshrdma
import meshrdma.integrations.ray
from tests.integrations.ray import actors
from tests.integrations.ray.actors import SECONDS, Actor, run
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def pair(cluster):
    return Actor.remote(), Actor.remote()


@pytest.fixture
def sender(pair):
    return pair[0]


@pytest.fixture
def receiver(pair):
    return pair[1]


def numbers(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def twice():
    small, large = numbers(3), numbers(300, 300)
    return [small, large, small, large, large[5:200], small[1:]]


OBJECTS = {
    "one": lambda: numbers(1024),
    "large": lambda: numbers(1024, 1024),
    "rows with gaps": lambda: numbers(64, 2048)[::2, 512:1536],
    "transposed": lambda: numbers(300, 500).T,
    "expanded": lambda: [numbers(1, 4096).expand(9, -1), numbers(9, 1).expand(-1, 4096)],
    "small and strided": lambda: [numbers(4, 6).T, numbers(9)[::2], numbers(2, 3, 4)[:, 1]],
    "conjugated": lambda: [numbers(n, dtype=torch.cfloat).mul(1j).conj() for n in (2, 3, 9999)],
    "empty": lambda: torch.empty(0, 3),
    "only empty ones": lambda: [torch.empty(0), torch.empty(2, 0)],
    "no dimensions": lambda: [torch.tensor(1.5), torch.tensor(2.5), torch.tensor(7)],
    "dtypes": lambda: [
        numbers(size, dtype=dtype)
        for size in (3, 5, 50_000)
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64)
    ],
    "nested": lambda: {"a": [numbers(2), (numbers(200, 200), 3)], "b": {"c": torch.empty(0)}},
    "twice": twice,
    "parameters": lambda: [torch.nn.Parameter(numbers(size)) for size in (2, 3, 50_000)],
    "no tensors": lambda: {"step": 3},
    "a thousand": lambda: [numbers(index % 7, 3) for index in range(1000)],
}


def check(it, name, received):
    torch.testing.assert_close(received, OBJECTS[name](), rtol=0, atol=0)


@pytest.mark.parametrize("name", OBJECTS)
def test_an_actor_and_the_driver_get_what_was_sent(sender, receiver, name):
    ref = sender.send.remote(lambda it: OBJECTS[name]())
    run(receiver, check, name, ref)
    check(None, name, ray.get(ref))


def test_the_receiver_reads_each_byte_once_in_one_transfer(sender, receiver):
    def counts(it, *received):
        peers = actors.agent().stats()["peers"].values()
        return [sum(peer[key] for peer in peers) for key in ("reads", "bytes_read")]

    before = run(receiver, counts)
    ref = sender.send.remote(lambda it: [*map(numbers, [4] * 1000), *[numbers(50_000)] * 2])
    assert run(receiver, counts, ref) == [before[0] + 1, before[1] + 216_000]


def test_small_tensors_arrive_with_memory_of_their_own(sender):
    received = ray.get(sender.send.remote(lambda it: [numbers(2, 2), numbers(5)]))
    assert [it.untyped_storage().nbytes() for it in received] == [16, 20]


def test_a_tensor_returned_twice_outlives_the_first_object(sender):
    run(sender, lambda it: setattr(it, "kept", numbers(50_000)))
    first, second = (sender.send.remote(lambda it: it.kept) for _ in range(2))
    assert torch.equal(ray.get(first), ray.get(second))
    del first
    eventually(lambda: len(run(sender, actors.regions)) == 1)
    run(sender, lambda it: setattr(it.kept, "data", torch.zeros(1)))
    assert torch.equal(ray.get(second), numbers(50_000))


@pytest.mark.parametrize("name", ["small and strided", "expanded", "dtypes", "no dimensions"])
def test_target_buffers_are_filled(sender, name):
    ref = sender.send.remote(lambda it: OBJECTS[name]())
    targets = [torch.zeros(it.shape, dtype=it.dtype) for it in OBJECTS[name]()]
    set_target_for_ref(ref, targets)
    assert list(map(id, ray.get(ref))) == list(map(id, targets))
    check(None, name, targets)


def test_an_actor_gets_what_another_has_put_into_its_parameters(sender, receiver):
    def load(it, refs):
        targets = [torch.nn.Parameter(torch.zeros(size)) for size in (2, 3, 50_000)]
        set_target_for_ref(refs[0], targets)
        ray.get(refs[0])
        check(it, "parameters", targets)

    refs = run(sender, lambda it: [ray.put(OBJECTS["parameters"](), _tensor_transport="meshrdma")])
    run(receiver, load, refs)


@pytest.mark.parametrize("width", [2, 300])
def test_a_model_with_tied_weights_can_be_the_target(sender, width):
    def weights(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(99, width), torch.nn.Linear(width, 99))
        model[1].weight = model[0].weight
        return list(model.state_dict().values())

    # A sender that casts or gathers its weights unties them.
    ref = sender.send.remote(lambda it: [each.clone() for each in weights(1)])
    set_target_for_ref(ref, targets := weights(2))
    assert list(map(id, ray.get(ref))) == list(map(id, targets))
    torch.testing.assert_close(targets, weights(1), rtol=0, atol=0)


def test_small_tensors_are_put_under_autocast(receiver):
    with torch.autocast("cpu"):
        ref = ray.put(OBJECTS["dtypes"](), _tensor_transport="meshrdma")
    run(receiver, check, "dtypes", ref)


def test_a_target_device_is_accepted(sender):
    ref = sender.send.remote(lambda it: OBJECTS["nested"]())
    set_target_device_for_ref(ref, "cpu")
    check(None, "nested", ray.get(ref))


def test_the_driver_puts_an_object_and_releases_it(receiver):
    ref = ray.put(OBJECTS["nested"](), _tensor_transport="meshrdma")
    run(receiver, check, "nested", ref)
    assert actors.regions()
    del ref
    eventually(lambda: not actors.regions())


def test_memory_is_released_when_ray_collects_the_object(sender, receiver):
    def make(it):
        it.storage = weakref.ref((large := numbers(1024, 1024)).untyped_storage())
        return large

    ref = sender.send.remote(make)
    run(receiver, check, "large", ref)
    assert run(sender, lambda it: it.storage() is not None)
    del ref
    eventually(lambda: run(sender, lambda it: it.storage() is None and not actors.regions()))


def test_small_objects_reuse_their_slots_and_overflow_into_regions(sender):
    def put(it, count):
        return [ray.put(torch.tensor([n, -n]), _tensor_transport="meshrdma") for n in range(count)]

    eventually(lambda: not actors.regions())
    for _ in range(2):
        refs = put(None, 130)
        assert len(actors.regions()) == 2
        received = run(sender, lambda it, refs: [each.tolist() for each in ray.get(refs)], refs)
        assert received == [[n, -n] for n in range(130)]
        del refs
        eventually(lambda: not actors.transport()._agent.offers._objects)


@pytest.mark.parametrize(
    ("size", "error"), [(4, meshrdma.LeaseExpired), (50_000, meshrdma.RegionNotFound)]
)
def test_a_late_reader_gets_an_error_and_not_another_object(receiver, size, error):
    def receive(it, metadata):
        return actors.transport().recv_multiple_tensors("first", metadata, None)

    transport = actors.transport()
    first = transport.extract_tensor_transport_metadata("first", [numbers(size)])
    assert transport.extract_tensor_transport_metadata("first", [numbers(size)]) == first  # a retry
    assert torch.equal(*run(receiver, receive, first), numbers(size))
    transport.garbage_collect("first", first, [])
    second = transport.extract_tensor_transport_metadata("second", [torch.zeros(size)])
    with pytest.raises(error):
        run(receiver, receive, first)
    transport.garbage_collect("second", second, [])


def test_a_freed_tensor_can_be_resized(sender, receiver):
    def resize(it):
        wait_tensor_freed(it.kept, SECONDS)
        eventually(it.kept.untyped_storage().resizable)  # It is late only if the peer is slow.
        return it.kept.resize_(2**21).numel()

    run(sender, lambda it: setattr(it, "kept", numbers(1024, 1024)))
    run(receiver, check, "large", sender.send.remote(lambda it: it.kept))
    assert run(sender, resize) == 2**21


def test_a_sparse_tensor_is_refused_and_the_sender_lives(sender):
    with pytest.raises(meshrdma.RegistrationError, match="plain tensors inside"):
        ray.get(sender.send.remote(lambda it: [numbers(3), numbers(3).to_sparse()]), timeout=20)
    check(None, "one", ray.get(sender.send.remote(lambda it: OBJECTS["one"]())))


def test_registering_again_does_nothing(sender):
    meshrdma.integrations.ray.register()
    run(sender, lambda it: meshrdma.integrations.ray.register())
    check(None, "one", ray.get(sender.send.remote(lambda it: OBJECTS["one"]())))


@contextlib.contextmanager
def frozen(actor):
    process = psutil.Process(run(actor, lambda it: os.getpid()))
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def made_by(actor, name="large"):
    ref = actor.send.remote(lambda it: OBJECTS[name]())
    assert ray.wait([ref], timeout=SECONDS)[0]
    return ref


def is_receiving(actor):
    """Ask on the thread that Ray keeps for errors, since the others are busy."""
    call = actor.__ray_call__.options(concurrency_group="_ray_system_error")
    return ray.get(call.remote(lambda it: bool(actors.transport()._receiving)), timeout=SECONDS)


def test_a_dead_sender_gives_an_error_and_the_receiver_lives(sender, receiver):
    doomed, pid = Actor.remote(), run(receiver, lambda it: os.getpid())
    run(receiver, check, "large", made_by(doomed))
    during, after, small = made_by(doomed), made_by(doomed), made_by(doomed, "one")
    run(receiver, check, "one", small)
    with frozen(doomed) as process:
        waiting = receiver.run.remote(check, "large", during)
        eventually(lambda: is_receiving(receiver))
        process.kill()
    late = [receiver.run.remote(check, *each) for each in (("large", after), ("one", small))]
    for ref in (waiting, *late, after, small):
        with pytest.raises(meshrdma.PeerUnavailable):
            ray.get(ref, timeout=20)
    run(receiver, check, "large", made_by(sender))
    assert run(receiver, lambda it: os.getpid()) == pid


def test_an_abort_ends_a_receive_from_a_frozen_sender(sender, receiver):
    ref = made_by(sender)
    with frozen(sender):
        waiting = receiver.run.remote(check, "large", ref)
        eventually(lambda: is_receiving(receiver))
        # Ray's monitor takes this step once a transfer has run out of time.
        transfer = ray.experimental.rdt.rdt_manager.TransferMetadata(
            sender, receiver, None, waiting, None, "MESHRDMA", ref.hex(), 0
        )
        manager = ray._private.worker.global_worker.rdt_manager
        manager._abort_transport(waiting, {waiting.hex(): transfer}, TimeoutError())
        with pytest.raises(meshrdma.TransferCancelled):
            ray.get(waiting, timeout=20)
    run(receiver, check, "large", ref)


@pytest.mark.parametrize("name", ["one", "large"])
def test_get_keeps_to_its_timeout(sender, name):
    ray.get(made_by(sender, name))
    ref = made_by(sender, name)
    with frozen(sender):
        began = time.monotonic()
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.5)
        assert time.monotonic() - began < actors.agent().timeout / 2
    check(None, name, ray.get(ref))


def test_get_keeps_to_its_timeout_with_many_objects(sender):
    refs = [sender.send.remote(lambda it: numbers(10_000)) for _ in range(100)]
    ray.wait(refs, num_returns=len(refs), timeout=SECONDS)
    with frozen(sender):
        began = time.monotonic()
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(refs, timeout=0.3)
        assert time.monotonic() - began < 5  # A wait of 0.1 s for each object would take 10 s.
    torch.testing.assert_close(ray.get(refs), [numbers(10_000)] * len(refs))


def test_an_actor_that_registers_for_itself_works_after_a_restart():
    @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
    class Restarting:
        def __init__(self):
            meshrdma.integrations.ray.register()

        @ray.method(tensor_transport="meshrdma")
        def send(self):
            return torch.tensor(os.getpid())

    actor = Restarting.remote()
    first = psutil.Process(ray.get(actor.send.remote(), timeout=SECONDS).item())
    first.kill()
    assert ray.get(actor.send.remote(), timeout=SECONDS).item() != first.pid


def test_a_process_with_another_token_is_told_the_remedy(sender):
    stranger = Actor.remote()
    run(stranger, lambda it: os.environ.update(MESHRDMA_TOKEN="another-token-than-theirs"))
    with pytest.raises(meshrdma.AuthError, match="same MESHRDMA_TOKEN"):
        run(stranger, check, "large", made_by(sender))
