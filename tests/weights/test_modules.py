"""`pull(into=module)` does what `load_state_dict` does, on a real transformers model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from meshrdma import weights
from tests.weights.support import publish

TOKENS = torch.arange(12)[None]


def llama(seed, *, tied=True):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=tied,
    )
    return LlamaForCausalLM(config).eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


@pytest.fixture(params=[False, True], ids=["staged", "in_place"])
def pull(request, reader):
    return lambda into, **options: weights.pull(
        reader, "model", into=into, in_place=request.param, **options
    )


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_hooks_run_and_version_counters_move(trainer, pull):
    publish(trainer, 1, source := llama(0))
    model, calls = llama(1), []
    model.model.norm.register_load_state_dict_post_hook(lambda it, _: calls.append(it.weight.sum()))
    loss = model(TOKENS, labels=TOKENS).loss
    pull(model)
    assert logits(model).equal(logits(source))
    assert len(calls) == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mappings_version_counters_move_too(trainer, pull):
    publish(trainer, 1, llama(0))
    loss = (model := llama(1))(TOKENS, labels=TOKENS).loss
    pull(model.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Scaler(nn.Module):
    def __init__(self, history):
        super().__init__()
        self.history = history

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


@pytest.mark.parametrize(
    "history", [{"amax": torch.ones(3), "steps": (1, None)}, torch.ones(9), "a"]
)
def test_extra_state_travels(trainer, pull, history):
    source, model = llama(0), llama(1)
    source.scaler, model.scaler = Scaler(history), Scaler(torch.zeros(2))
    publish(trainer, 1, source)
    pull(model)
    assert repr(model.scaler.history) == repr(history)


def test_a_module_whose_state_dict_gives_copies_is_filled(trainer, pull):
    def split(module, state, prefix, _):
        state[f"{prefix}gate"], state[f"{prefix}up"] = state.pop(f"{prefix}weight").clone().chunk(2)

    def join(module, state, prefix, *_):
        state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}gate"), state.pop(f"{prefix}up")])

    source, model = llama(0), llama(1)
    for each in (source, model):
        each.model.layers[0].mlp.up_proj.register_state_dict_post_hook(split)
        each.model.layers[0].mlp.up_proj.register_load_state_dict_pre_hook(join)
    publish(trainer, 1, source)
    pull(model)
    assert logits(model).equal(logits(source))


@pytest.mark.filterwarnings("ignore:.*(FSDP|NO_SHARD|state_dict)")
@pytest.mark.parametrize(
    "shard", [fully_shard, lambda it: FullyShardedDataParallel(it, device_id=torch.device("cpu"))]
)
def test_fsdp_is_filled(trainer, pull, process_group, shard):
    publish(trainer, 1, source := llama(0))
    pull(model := shard(llama(1)))
    assert logits(model).equal(logits(source))


WRAPPERS = {
    "none": lambda it: it,
    "compile": lambda it: torch.compile(it, backend="eager"),
    "DataParallel": nn.DataParallel,
    "DDP over compile": lambda it: nn.parallel.DistributedDataParallel(WRAPPERS["compile"](it)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_prefixes_are_ignored_on_both_sides(trainer, reader, pull, process_group, wrapper):
    publish(trainer, 1, WRAPPERS[wrapper](source := llama(0)))
    for wrap in WRAPPERS.values():
        pull(wrap(model := llama(1)))
        assert logits(model).equal(logits(source))
    assert [name for name, _ in weights.open(reader, "model").lazy()] == list(source.state_dict())


def test_keys_that_only_one_side_has_are_an_error_unless_it_is_not_strict(trainer, pull):
    source, model = llama(0), llama(1)
    source.adapter, model.probe = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    publish(trainer, 1, source)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(
        ValueError, match=r"'probe.weight' is not in it\n.*'adapter.weight' is not in the"
    ):
        pull(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    pull(model, strict=False)
    assert logits(model).equal(logits(source))
    assert model.probe.weight.equal(before["probe.weight"])


def test_a_tied_weight_that_was_published_once_fills_all_its_names(trainer, pull):
    publish(trainer, 1, dict((source := llama(0)).named_parameters()))
    pull(model := llama(1))
    assert logits(model).equal(logits(source))
    publish(trainer, 2, llama(0, tied=False))
    with pytest.raises(ValueError, match="are tied here, but were published with different"):
        pull(model)
    assert logits(model).equal(logits(source))


def test_a_module_on_the_meta_device_gets_memory_ties_and_buffers(trainer, pull):
    publish(trainer, 1, source := llama(0))
    with torch.device("meta"):
        model, second = llama(1), llama(1)
    pull(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert isinstance(model.lm_head.weight, nn.Parameter)
    assert logits(model).equal(logits(source))
    publish(trainer, 2, source.state_dict())
    with pytest.raises(ValueError, match=r"non-persistent buffer '.*inv_freq' is not in it"):
        pull(second)
    assert second.lm_head.weight.is_meta


@pytest.mark.parametrize("form", [lambda it: it, lambda it: it.state_dict()])
def test_cast_converts_each_tensor_to_its_destinations_dtype(trainer, pull, form):
    publish(trainer, 1, source := llama(0))
    model = llama(1).bfloat16()
    model.model.norm.double()
    with pytest.raises(ValueError, match="cast=True"):
        pull(form(model))
    pull(form(model), cast=True)
    for key, tensor in model.state_dict().items():
        assert tensor.equal(source.state_dict()[key].to(tensor.dtype)), key


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_saved_model_is_published_from_its_folder(trainer, pull, tmp_path, shard_size):
    (source := llama(0).bfloat16()).save_pretrained(tmp_path, max_shard_size=shard_size)
    publish(trainer, 1, tmp_path)
    pull(model := llama(1).bfloat16())
    assert logits(model).equal(logits(source))


def test_an_optimizer_goes_on_as_the_original_does(trainer, reader):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()

    source, model = llama(0), llama(1)
    original, fresh = (
        torch.optim.AdamW(source.parameters(), 0.01),
        torch.optim.AdamW(model.parameters()),
    )
    step(source, original)
    publish(trainer, 1, source)
    weights.publish(trainer, "optimizer", original, version=1).wait()
    weights.pull(reader, "model", into=model)
    weights.pull(reader, "optimizer", into=fresh)
    step(source, original)
    step(model, fresh)
    assert logits(model).equal(logits(source))


def test_a_meta_tensor_that_nothing_would_fill_is_refused(trainer, pull):
    def leave_out(module, state, *_):
        del state["model.norm.weight"]

    source = llama(0)
    with torch.device("meta"):
        model = llama(1)
    for each in (source, model):
        each.register_state_dict_post_hook(leave_out)
    publish(trainer, 1, source)
    with pytest.raises(ValueError, match=r"'model\.norm\.weight' is on the meta device"):
        pull(model, strict=False)
    assert all(it.is_meta for it in model.parameters())


def test_a_model_made_in_inference_mode_is_loaded_outside_it(trainer, pull):
    publish(trainer, 1, source := llama(0))
    with torch.inference_mode():
        model = llama(1)
    pull(model)
    with torch.inference_mode():
        assert logits(model).equal(logits(source))


def test_a_fresh_optimizer_of_a_sharded_model_gets_sharded_state(trainer, pull, process_group):
    def step(model, optimizer):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    source, model = fully_shard(llama(0)), fully_shard(llama(0))
    theirs, ours = (torch.optim.AdamW(each.parameters()) for each in (source, model))
    step(source, theirs)
    model.load_state_dict(source.state_dict())
    publish(trainer, 1, theirs)
    pull(ours)
    step(source, theirs)
    step(model, ours)
    for one, other in zip(source.parameters(), model.parameters(), strict=True):
        assert one.to_local().equal(other.to_local())

    before = [it["exp_avg"].to_local().clone() for it in ours.state.values()]
    ours.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match="parameter groups"):
        pull(ours)
    assert all(map(torch.equal, before, (it["exp_avg"].to_local() for it in ours.state.values())))
