"""Servers that start from a folder without weights."""

import pytest

from tests.integrations.vllm import models
from tests.integrations.vllm.servers import ExitedEarly, serving
from tests.integrations.vllm.weights_support import (
    Trainer,
    assert_serves,
    server,
    status,
    update,
    weightless,
)

CONFIG = models.config(intermediate_size=8192)


def test_replicas_start_from_a_trainer_and_then_from_their_neighbours(ctrl_url, tmp_path):
    folder = weightless(tmp_path, CONFIG)
    with Trainer(ctrl_url, CONFIG) as trainer:
        load = {"name": trainer.name}
        model = trainer.publish(1)
        with serving(server(folder, ctrl_url, load=load, tensor_parallel_size=2)) as (first,):
            assert_serves(first, model)
            model = trainer.publish(2)
            update(first, trainer.info(2))
            total = sum(it.nbytes for it in model.parameters())
            trainer.close()

            options = {"load": load, "weight_transfer_config": None}
            with serving(
                server(folder, ctrl_url, tensor_parallel_size=2, **options),
                server(folder, ctrl_url, **options),
            ) as (same, other):
                for each in (first, same, other):
                    assert_serves(each, model)
                    assert {it["version"] for it in status(each)} == {2}
                assert all(sum(it["sources"].values()) < 0.7 * total for it in status(same))
                assert sum(status(other)[0]["sources"].values()) == total


def test_a_version_that_lacks_a_key_stops_the_start(ctrl_url, tmp_path):
    with Trainer(ctrl_url, CONFIG) as trainer:
        trainer.publish(1, lambda state: {k: it for k, it in state.items() if "1.mlp.up" not in k})
        with server(weightless(tmp_path, CONFIG), ctrl_url, load=trainer.info()) as it:
            with pytest.raises(ExitedEarly):
                it.ready()
            assert "elements of 'model.layers.1.mlp.gate_up_proj.weight'" in it.log()
