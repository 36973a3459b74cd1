"""The implementation of `meshrdma.weights`.

A *holder* is an agent that serves a version: a publisher, or an agent that pulled the version with
`offer=True`. A *box* is a rectangular part of a tensor, and a *shard* is a box as one holder serves
it. A reader *retains* a version to keep its holders from freeing it.
"""
