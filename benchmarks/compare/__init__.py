"""Compares meshrdma with other engines: `python -m benchmarks.compare`.

A *contender* is an engine on one transport, or a floor. A *floor* is the time that the bare system
calls take for the same work. In this package, "the peers" are the other engines.
"""
