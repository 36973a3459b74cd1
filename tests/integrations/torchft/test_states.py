"""What a state may hold, and the form in which it arrives."""

import gc
import io
import pickle
import re
import weakref
from collections import Counter, OrderedDict
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch

from meshrdma.integrations.torchft import _state
from tests.integrations.torchft.support import carried


def test_plain_values_keep_their_types_and_nothing_is_unpickled(pair, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    state = {
        "simple": [None, True, -1, 2**64 - 1, 0.5, float("nan"), "é", b"\0", 1 - 2j],
        "large": (2**127 + 1, -(2**70)),
        (1, "key"): {3: {4}, None: frozenset([5]), "tag": ["tensor", 0]},
        "mappings": [OrderedDict(b=1, a=2), Counter({30: 2}), {}],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)],
        "numpy": [np.arange(6, dtype=">u4").reshape(2, 3).T, np.float64(2), np.empty((0, 2))],
        "other": [bytearray(b"a"), timedelta(days=1, microseconds=1)],
    }
    assert repr(carried(pair, state)) == repr(state)
    assert carried(pair, io.BytesIO(b"file")).read() == b"file"


_TENSORS = {
    "scalar": lambda: torch.tensor(3.0),
    "empty": lambda: torch.empty(0, 3),
    "bool": lambda: torch.rand(5) > 0.5,
    "bfloat16": lambda: torch.rand(300, 301).bfloat16(),
    "float8": lambda: torch.rand(7).to(torch.float8_e4m3fn),
    "gaps": lambda: torch.rand(10, 10)[1::2, 3:],
    "one_of_many": lambda: torch.rand(10)[1::20],
    "expanded": lambda: torch.rand(3, 1).expand(3, 4),
    "conjugate": lambda: torch.rand(4, dtype=torch.complex64).conj(),
    "parameter": lambda: torch.nn.Parameter(torch.rand(4)),
}


def test_tensors_of_every_kind(pair):
    state = {name: make() for name, make in _TENSORS.items()}
    torch.testing.assert_close(carried(pair, state), state, rtol=0, atol=0)


def test_strides_and_ties_are_kept(pair):
    weight = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    square = torch.rand(3, 3)
    got = carried(pair, [weight, weight.detach(), square, square.T])
    torch.testing.assert_close(got, [weight, weight, square, square.T], check_stride=True)
    assert got[0].data_ptr() == got[1].data_ptr() != weight.data_ptr()


def test_a_healed_replica_takes_the_same_next_step(pair):
    def replica():
        model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(200))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])

    def step(model, optimizer, schedule):
        optimizer.zero_grad()
        model(batch).pow(3).sum().backward()
        optimizer.step()
        schedule.step()

    batch, live, healed = torch.rand(8, 200), replica(), replica()
    step(*live)
    states = carried(pair, [it.state_dict() for it in live])
    assert states[0]._metadata == live[0].state_dict()._metadata
    for part, state in zip(healed, states, strict=True):
        part.load_state_dict(state)
    step(*live)
    step(*healed)
    torch.testing.assert_close(healed[0].state_dict(), live[0].state_dict(), rtol=0, atol=0)
    assert healed[2].state_dict() == live[2].state_dict()


def test_each_tensor_gives_its_memory_back_by_itself(pair):
    size = 64 * 2**20
    state = [torch.ones(size + 1, dtype=torch.uint8) for _ in range(3)]
    gc.disable()
    try:
        got = carried(pair, state)
        before = psutil.Process().memory_info().rss
        del got[1]
        assert before - psutil.Process().memory_info().rss > size * 0.9
        assert all(it.untyped_storage().nbytes() == size + 1 and it.all() for it in got)
        sent = weakref.ref(state.pop().untyped_storage())
        assert sent() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "value", [object(), np.array([None]), torch.eye(2).to_sparse(), torch.empty(1, device="meta")]
)
def test_anything_else_is_refused_by_its_place(pair, value):
    with pytest.raises(TypeError, match=re.escape("state['user'][1] is a") + ".*state_dict"):
        carried(pair, {"user": [0, value]})
    assert carried(pair, "the next state") == "the next state"


@pytest.mark.parametrize("tree", [["eval", "1"], ["ndarray", "O", [1], bytes(8)], {}])
def test_a_malformed_tree_makes_no_object(tree):
    with pytest.raises(ValueError, match=r"malformed|OBJECT"):
        _state.put_together(tree, [])
