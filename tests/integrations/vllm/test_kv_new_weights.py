"""Hand-offs between real servers whose weights change in other ways than through meshrdma."""

import httpx
import pytest

from tests.integrations.vllm import models
from tests.integrations.vllm.kv_support import check_hand_off, decode, mesh_server, prefill
from tests.integrations.vllm.servers import serving
from tests.integrations.vllm.weights_support import call, update

PROMPT = models.prompt(100)
OPTIONS = {
    "env": {"VLLM_SERVER_DEV_MODE": "1"},
    "weight_transfer_config": {"backend": "from_file"},
    "worker_extension_cls": f"{__package__}.other_backend.Extension",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(made):
        models.make(folder, models.config(), seed)
    return made


@pytest.fixture(scope="module")
def started(folders):
    sizes = (1, 1, 2)
    with serving(
        *(mesh_server(folders[0], tensor_parallel_size=it, **OPTIONS) for it in sizes)
    ) as servers:
        yield servers


@pytest.fixture
def servers(started, folders):
    yield started
    for server in started:
        reload(server, folders[0])


def reload(server, folder):
    server.post(
        "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    )


def transfer(server, folder):
    update(server, {"path": str(folder / "model.safetensors")})


def assert_refused(target, parameters, cause="the prefill server has another model"):
    before = target.log().count(cause)
    with pytest.raises(httpx.HTTPStatusError):
        decode(target, PROMPT, parameters)
    assert target.log().count(cause) > before


@pytest.mark.parametrize("change", [reload, transfer])
def test_both_servers_must_have_the_update(servers, folders, change):
    source, _, target = servers
    change(source, folders[1])
    assert_refused(target, prefill(source, PROMPT))
    assert_refused(source, prefill(target, PROMPT))
    change(target, folders[1])
    check_hand_off(source, target, PROMPT)
    expected = models.generate(models.build(models.config(), 1), PROMPT)
    assert decode(source, PROMPT, prefill(target, PROMPT)).matches(expected)


def test_a_reload_counts_by_what_the_folder_holds_now(servers, tmp_path):
    source, _, target = servers
    models.make(tmp_path, models.config(), 0)
    reload(source, tmp_path)
    check_hand_off(source, target, PROMPT)
    models.make(tmp_path, models.config(), 2)
    call(source, "reload_weights")
    assert_refused(target, prefill(source, PROMPT))


def test_a_hand_off_from_before_an_update_is_refused(servers, folders):
    source, target, _ = servers
    old = prefill(source, PROMPT)
    for server in source, target:
        reload(server, folders[1])
    check_hand_off(source, target, PROMPT)
    assert_refused(target, old, "weights have changed since")


def test_a_call_that_changes_nothing_keeps_a_hand_off(servers, folders):
    source, target, _ = servers
    old = prefill(source, PROMPT)
    reload(source, folders[0])
    check_hand_off(source, target, PROMPT)
    expected = models.generate(models.build(models.config(), 0), PROMPT)
    assert decode(target, PROMPT, old).matches(expected)


def test_a_write_past_the_models_loader(servers, folders):
    source, target, wider = servers
    write = "scale_in_place", "model.layers.0.self_attn.qkv_proj.weight", "0.5"
    call(source, *write)
    assert_refused(target, prefill(source, PROMPT))
    assert_refused(wider, prefill(source, PROMPT))
    call(target, *write)
    check_hand_off(source, target, PROMPT)
    reload(source, folders[0])
    check_hand_off(source, wider, PROMPT)
