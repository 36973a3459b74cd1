"""The Python half of `Transfer`: callbacks, `await`, and transfers that a coroutine completes."""
