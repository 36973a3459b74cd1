"""The weight-transfer backend and the load format.

A `replica` is one rank's agent and weights. It gets a version in two halves. First `fetch` finds
the rank's `share` with a `dry_run` of the model's own loader, and reads it into host memory. Only
when all `ranks` have theirs does `engine` or `loader` write to the model.
"""
