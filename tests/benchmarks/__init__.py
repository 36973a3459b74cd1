"""Tests of the benchmarks' own code. They measure nothing."""
