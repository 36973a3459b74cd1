"""The entry point, in servers that may have no use for it."""

import sys

import pytest

from meshrdma.integrations.vllm import register

pytestmark = pytest.mark.vllm_ci


def test_a_vllm_that_lacks_what_the_plug_in_needs_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer", None)
    register.__wrapped__()
    assert "made for vLLM 0.32" in caplog.text
