"""torch's CUDA tensors, which need a real GPU and a torch that was built for it."""

import os

import pytest
import torch

from meshrdma import weights
from tests.support.waiting import DEADLINE

SLOW_KERNEL_CYCLES = 10**9


def register_there(ends, name="there"):
    def register(it):
        import torch

        it.tensors[name] = torch.arange(4096, device="cuda").to(torch.bfloat16).view(64, 64)
        torch.cuda.synchronize()
        it.agent.register_tensor(name, it.tensors[name])

    ends.target.run(register, timeout=120)
    return ends.agent.remote(ends.peer, name)


def expected():
    return torch.arange(4096, device="cuda").to(torch.bfloat16).view(64, 64)


def test_a_read_gives_a_cuda_tensor_that_the_next_kernel_sees(ends):
    assert torch.equal(register_there(ends)[3:, ::2].read().wait(DEADLINE), expected()[3:, ::2])


def test_a_write_follows_torchs_current_stream(ends):
    remote, source = register_there(ends), torch.zeros_like(expected())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        source.fill_(7)
        transfer = remote.write(source)
        assert not transfer.done()
    transfer.wait(DEADLINE)
    assert ends.target.run(lambda it: bool((it.tensors["there"] == 7).all()))


def test_empty_gives_a_torch_tensor(ends):
    out = ends.agent.empty("out", (64, 64), torch.bfloat16, device="cuda")
    assert out.is_cuda
    assert torch.equal(register_there(ends).read(out).wait(DEADLINE), expected())


@pytest.mark.parametrize("transport", ["local"])
def test_expandable_segments_are_staged(ends):
    setting = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    ends.target.run(lambda it: os.environ.update(setting))
    transfer = register_there(ends).read()
    assert torch.equal(transfer.wait(DEADLINE), expected())
    assert transfer.path == "staged"


def test_a_model_is_published_and_pulled_on_the_device(mesh):
    trainer, reader = mesh.agent(), mesh.agent()
    trained, served = (torch.nn.Linear(300, 200, device="cuda") for _ in range(2))
    served.to(torch.bfloat16)
    state = trained.state_dict()
    weights.publish(trainer, "model", state, version=1, dtype=torch.bfloat16).wait(DEADLINE)
    weights.pull(reader, "model", into=served.state_dict(), verify=True)
    assert torch.equal(served.weight, trained.weight.to(torch.bfloat16))
