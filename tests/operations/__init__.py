"""Tests of a mesh as an operator runs it: behind proxies, under limits, and with real stores."""
