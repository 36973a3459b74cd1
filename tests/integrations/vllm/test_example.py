"""The example, which has the connector and the weights in the same servers."""

import subprocess
import sys
from pathlib import Path

import tokenizers
import transformers

from tests.integrations.vllm import models

_EXAMPLE = Path(__file__).parents[3] / "examples" / "vllm_serving.py"


def test_the_example(tmp_path):
    models.make(tmp_path, models.config())
    letters = tokenizers.models.BPE({chr(32 + it): it for it in range(models.VOCABULARY)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(tmp_path)
    done = subprocess.run(
        [sys.executable, _EXAMPLE, tmp_path], capture_output=True, text=True, timeout=700
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("verified") == 3
