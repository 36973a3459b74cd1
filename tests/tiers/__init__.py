"""Splits the tests into tiers. `python -m tests.tiers --help` lists them."""
