"""The other tests mean something only if the tiny models notice a wrong block or weight."""

import pytest
import torch

from tests.integrations.vllm import models

pytestmark = pytest.mark.vllm_ci


@pytest.mark.parametrize("block", [0, 13, 30])
def test_one_wrong_block_of_a_long_prompt_changes_the_tokens(block):
    model, prompt = models.build(models.config()), models.prompt(1024)
    changed = prompt.copy()
    changed[32 * block : 32 * (block + 1)] = models.prompt(32, seed=1)
    assert models.generate(model, changed).tokens != models.generate(model, prompt).tokens


def test_any_one_stale_weight_changes_the_completion():
    model, other = models.build(models.config()), models.build(models.config(), seed=1)
    expected = models.generate(model, prompt := models.prompt(40), 2)
    for (name, weight), stale in zip(model.named_parameters(), other.parameters(), strict=True):
        torch.utils.swap_tensors(weight, stale)
        assert not models.generate(model, prompt, 2).matches(expected), name
        torch.utils.swap_tensors(weight, stale)
