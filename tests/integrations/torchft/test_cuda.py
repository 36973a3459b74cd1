"""States on GPUs: real ones with a real driver, and otherwise those of `torch_double`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cuda import torch_double
from tests.cuda.torch_double import last_device
from tests.integrations.torchft.support import LONG, carried, receive

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _cuda():
    with torch_double.installed():
        yield


def test_the_state_is_that_after_an_optimizer_step_which_is_still_queued(pair):
    source, receiver = pair
    last = last_device()
    state = [torch.zeros(1000, device=it) for it in ("cuda:0", last)]
    for tensor in state:
        torch.cuda.synchronize(tensor.device)
        tensor.fill_(7)

    def send():
        """The Manager sends on a thread and a stream of its own, which waits for no other."""
        with torch.cuda.stream(torch.cuda.Stream(0)), torch.cuda.stream(torch.cuda.Stream(last)):
            source.send_checkpoint([1], 1, state, LONG)

    with ThreadPoolExecutor() as pool:
        pool.submit(send).result()
    assert [it.unique().tolist() for it in receive(receiver, source)] == [[7], [7]]


def test_tensors_arrive_in_host_memory_with_their_ties_and_formats(pair):
    values = torch.arange(120.0).view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    weight = torch.nn.Parameter(values.to(last_device()))
    state = {"weight": weight, "tied": weight.detach(), "strided": weight[:, ::2], "host": values}
    received = carried(pair, state)
    assert all(it.is_cpu and torch.equal(it, state[key].cpu()) for key, it in received.items())
    assert received["weight"].data_ptr() == received["tied"].data_ptr()
    assert received["weight"].stride() == values.stride()


def test_a_model_and_its_optimizer_heal_on_the_device(pair):
    def replica():
        model = torch.nn.Linear(8, 4, device=last_device())
        return model, torch.optim.SGD(model.parameters(), momentum=0.9)

    (model, optimizer), (healed, its_optimizer) = replica(), replica()
    optimizer.state[model.weight]["momentum_buffer"] = torch.rand_like(model.weight)
    received = carried(pair, [model.state_dict(), optimizer.state_dict()])
    healed.load_state_dict(received[0])
    its_optimizer.load_state_dict(received[1])
    assert torch.equal(healed.weight, model.weight)
    assert torch.equal(
        its_optimizer.state[healed.weight]["momentum_buffer"],
        optimizer.state[model.weight]["momentum_buffer"],
    )
