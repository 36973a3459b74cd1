"""torch's CUDA tensors: real ones with a real driver, and otherwise those of `torch_double`."""

import os

import pytest
import torch

from meshrdma import weights
from tests.cuda import driver, torch_double
from tests.cuda.torch_double import busy_stream, last_device
from tests.support.waiting import DEADLINE

only_local = pytest.mark.parametrize("transport", ["local"])


@pytest.fixture(autouse=True)
def _cuda(_plain_driver):
    with torch_double.installed():
        yield


def expected(device="cuda"):
    return torch.arange(4096, device=device).to(torch.bfloat16).view(64, 64)


class Pair:
    """A reader, and an owner in the same process that has registered `expected()`."""

    def __init__(self, mesh):
        self.reader, self.owner, self.owned = mesh.agent(), mesh.agent(), expected()
        torch.cuda.synchronize()
        self.owner.register_tensor("there", self.owned)
        self.remote = self.reader.remote(self.owner.alias, "there")


@pytest.fixture
def pair(mesh):
    return Pair(mesh)


def zeros(device):
    """This also loads the kernel of `fill_`, which a real driver cannot do behind a busy stream."""
    tensor = torch.empty((64, 64), dtype=torch.bfloat16, device=device).fill_(0)
    torch.cuda.synchronize(device)
    return tensor


def test_a_read_gives_a_cuda_tensor_that_the_next_kernel_sees(pair):
    transfer = pair.remote[3:, ::2].read()
    assert torch.equal(transfer.wait(DEADLINE), expected()[3:, ::2])
    assert transfer.path != "host"


@only_local
def test_new_tensors_are_on_the_current_device(pair):
    with torch.cuda.stream(torch.cuda.Stream(last_device())):
        out = pair.reader.empty("out", (64, 64), torch.bfloat16, device="cuda")
        nothing = pair.reader.empty("nothing", 0, torch.bfloat16, device="cuda")
        results = [pair.remote.read().wait(DEADLINE), pair.remote.read(out).wait(DEADLINE)]
        assert {str(it.device) for it in [nothing, *results]} == {last_device()}
        assert all(torch.equal(it, expected()) for it in results)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_write_follows_torchs_stream(pair, is_named):
    source = zeros(last_device())
    pair.remote.write(source).wait(DEADLINE)
    with busy_stream(last_device()) as stream:
        source.fill_(7)
        with torch.cuda.stream(torch.cuda.Stream(last_device()) if is_named else stream):
            transfer = pair.remote.write(source, stream=stream if is_named else None)
        assert not transfer.done()
    transfer.wait(DEADLINE)
    assert bool((pair.owned == 7).all())


@only_local
def test_a_new_tensor_is_not_filled_before_the_current_stream_is_done_with_its_memory(pair):
    pair.remote.read().wait(DEADLINE)
    idle = torch.cuda.Stream()
    with busy_stream("cuda:0"):
        transfer = pair.remote.read(stream=idle)
        pair.remote.read(torch.empty(64, 64, dtype=torch.bfloat16)).wait(DEADLINE)
        assert not transfer.done()
    assert torch.equal(transfer.wait(DEADLINE), expected())


@only_local
def test_a_message_follows_the_current_stream(pair):
    source, out = zeros("cuda:0"), zeros("cuda:0")
    source.fill_(3)
    sending = pair.reader.send(pair.owner.alias, source)
    pair.owner.recv(pair.reader.alias, out).wait(DEADLINE)
    sending.wait(DEADLINE)
    assert bool((out == 3).all())


@only_local
@pytest.mark.parametrize("is_expandable", [False, True] if driver.IS_REAL else [False])
def test_between_processes(ends, is_expandable):
    def register(it):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{is_expandable}"
        import torch

        from tests.cuda import torch_double

        torch_double.install_for_good()
        it.tensors["there"] = torch.arange(4160, device="cuda").to(torch.bfloat16)[64:]
        torch.cuda.synchronize()
        it.agent.register_tensor("there", it.tensors["there"])

    ends.target.run(register, timeout=120)
    transfer = ends.agent.remote(ends.peer, "there").read()
    wanted = torch.arange(64, 4160, device="cuda").to(torch.bfloat16)
    assert torch.equal(transfer.wait(DEADLINE), wanted)
    assert transfer.path == ("staged" if is_expandable else "cuda-ipc")


@only_local
@pytest.mark.parametrize("how", ["converted", "in place", "cast", "fetched"])
def test_a_model_is_published_and_pulled_on_the_device(mesh, how):
    trainer, reader = mesh.agent(), mesh.agent()
    dtype = torch.float32 if how == "in place" else torch.bfloat16
    trained = torch.nn.Linear(300, 200, device="cuda")
    served = torch.nn.Linear(300, 200, device=last_device(), dtype=dtype)
    options = {"converted": {"dtype": dtype}, "in place": {"copy": False}}.get(how, {})
    weights.publish(trainer, "model", trained.state_dict(), version=1, **options).wait(DEADLINE)
    if how == "fetched":
        weights.fetch(reader, "model").wait(DEADLINE).apply(served, cast=True)
    else:
        weights.pull(reader, "model", into=served.state_dict(), verify=True, cast=how == "cast")
    for name, tensor in trained.state_dict().items():
        assert torch.equal(served.state_dict()[name].cpu(), tensor.to(dtype).cpu())


@only_local
def test_versions_that_end_in_the_background_leave_a_capture_intact(mesh):
    trainer, reader = mesh.agent(), mesh.agent()
    first, second = {"w": expected()}, {"w": torch.zeros(8)}
    weights.publish(trainer, "model", first, version=1, copy=False).wait(DEADLINE)
    with driver.Stream().capturing():
        pulled = weights.fetch(reader, "model", verify=True).wait(DEADLINE)
        weights.publish(trainer, "model", second, version=2, keep=1).wait(DEADLINE)
        weights.unpublish(trainer, "model")
    into = {"w": zeros("cuda:0")}
    pulled.apply(into)
    assert torch.equal(into["w"], expected())


@only_local
@pytest.mark.parametrize("has_targets", [False, True])
def test_a_ray_object_is_whole_before_any_stream_uses_it(mesh, has_targets):
    from meshrdma.integrations.ray._fetch import Fetch
    from meshrdma.integrations.ray._offers import Offers

    offers, receiver = Offers(mesh.agent()), mesh.agent()
    with torch.cuda.stream(torch.cuda.Stream()):
        sent = [torch.arange(size, device="cuda") for size in (5, 70_000, 9)]
    targets = [torch.empty_like(it) for it in sent] if has_targets else None
    received = Fetch(receiver, "id", offers.add("id", sent), targets).finish(DEADLINE)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert all(it.is_cuda and torch.equal(it.cpu(), torch.arange(len(it))) for it in received)
    assert [len(it) for it in received] == [5, 70_000, 9]


@pytest.mark.parametrize("size", [100, 10_000])
def test_vllms_samples_do_not_depend_on_the_device(size):
    from meshrdma.integrations.vllm import _samples

    on_host, on_device = (torch.arange(size, device=it).float() for it in ("cpu", "cuda"))
    assert _samples.of_parameter(on_device) == _samples.of_parameter(on_host)
    assert _samples.of_parameter(on_device + 1) != _samples.of_parameter(on_host)


def test_verls_slots_are_packed_and_unpacked_on_the_device():
    from meshrdma.integrations.verl._packing import Packer, Unpacker

    slot, weight = torch.empty(2**14, dtype=torch.uint8, device="cuda"), expected().t()
    packer = Packer(slot)
    assert packer.add("w", weight.shape, weight)
    [(_, unpacked)] = Unpacker().add(packer.header, slot)
    assert torch.equal(unpacked, weight)
