"""The weights in torch's CUDA tensors."""

import pytest
import torch

import meshrdma
from meshrdma import weights
from tests.cuda import torch_double
from tests.cuda.torch_double import busy_stream, last_device
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.parametrize("transport", ["local"])


@pytest.fixture(autouse=True)
def _cuda(_plain_driver):
    with torch_double.installed():
        yield


def values(device="cpu"):
    return torch.arange(16 * 1024, dtype=torch.float32, device=device).view(16, 1024)


def zeros(dtype=torch.float32):
    """This also loads the kernel of `fill_`, which a real driver cannot do behind a busy stream."""
    tensor = torch.empty(16, 1024, dtype=dtype, device=last_device()).fill_(0)
    torch.cuda.synchronize(tensor.device)
    return tensor


@pytest.fixture
def reader(mesh):
    weights.publish(mesh.agent(), "model", {"w": values()}, version=1).wait(DEADLINE)
    return mesh.agent()


@pytest.fixture(params=["open", "fetch"])
def version(request, reader):
    is_open = request.param == "open"
    found = weights.open(reader, "model") if is_open else weights.fetch(reader, "model").wait()
    with found:
        yield found


@pytest.mark.parametrize(
    "options", [{}, {"copy": False}, {"bands": {"w": 4}}, {"dtype": "float16"}]
)
def test_publishing_follows_the_current_stream(mesh, options):
    trained = zeros()
    with torch.cuda.stream(torch.cuda.Stream(trained.device)):
        trained.fill_(7)
        published = weights.publish(mesh.agent(), "model", {"w": trained}, version=1, **options)
    published.wait(DEADLINE)
    assert bool((weights.pull(mesh.agent(), "model").state["w"] == 7).all())


def test_tensors_that_a_generator_makes_in_one_block_are_published_apart(mesh):
    def gather():
        for number in range(4):
            yield str(number), torch.full((8,), number, device="cuda")

    weights.publish(mesh.agent(), "model", gather(), version=1).wait(DEADLINE)
    state = weights.pull(mesh.agent(), "model").state
    assert [it.tolist() for it in state.values()] == [[number] * 8 for number in range(4)]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_pull_lands_after_the_kernels_that_were_queued(reader, in_place, dtype):
    into = zeros(dtype)
    with torch.cuda.stream(torch.cuda.Stream(into.device)):
        into.fill_(7)
        weights.pull(reader, "model", into={"w": into}, in_place=in_place, cast=True)
        assert torch.equal(into.cpu(), values().to(dtype))


def test_tensors_that_were_pulled_in_place_are_offered_from_the_device(mesh):
    trainer, first, into = mesh.agent(), mesh.agent(), {"w": zeros()}
    weights.publish(trainer, "model", {"w": values()}, version=1).wait(DEADLINE)
    weights.pull(first, "model", into=into, in_place=True, offer=True)
    weights.unpublish(trainer, "model")
    pulled = weights.pull(mesh.agent(), "model")
    assert list(pulled.sources) == [first.alias]
    assert torch.equal(pulled.state["w"], values())


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_module_is_loaded_on_the_device(mesh, has_hook):
    trained, served = torch.nn.Linear(30, 20), torch.nn.Linear(30, 20, device=last_device())
    if has_hook:
        served.register_load_state_dict_pre_hook(lambda *_: None)
    weights.publish(mesh.agent(), "model", trained, version=1).wait(DEADLINE)
    weights.pull(mesh.agent(), "model", into=served)
    assert served.weight.is_cuda
    assert torch.equal(served.weight.cpu(), trained.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_lazy_tensor_lands_in_a_block_that_a_queued_kernel_still_writes(version, dtype):
    [(_, lazy)] = version.lazy()
    with torch.cuda.stream(torch.cuda.Stream(last_device())):
        address = zeros(dtype).fill_(7).data_ptr()
        parameter = torch.empty(16, 1024, dtype=dtype, device=last_device())
        assert parameter.data_ptr() == address
        parameter[:, :512].copy_(lazy[:, 512:])
        assert torch.equal(parameter.cpu()[:, :512], values()[:, 512:].to(dtype))


def test_a_lazy_tensor_is_on_the_host_whatever_the_default_device(version):
    with torch.device("cuda"):
        [(_, lazy)] = version.lazy()
        assert lazy[1, :2].numpy().tolist() == [1024, 1025]
        assert torch.equal(lazy.to("cuda"), values("cuda"))


def test_a_read_behind_a_stuck_stream_times_out_and_writes_nothing(version):
    out = zeros()
    with busy_stream(out.device):
        error = version["w"].read(out, timeout=0.02).exception(DEADLINE)
    assert isinstance(error, meshrdma.TransferTimeout)
    version["w"][0].read().wait(DEADLINE)
    assert not out.any()
