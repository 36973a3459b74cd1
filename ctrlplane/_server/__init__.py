"""The control-plane server.

A route in `http` calls one of the `services`, which commits its edit to the `store`. The store's
events then update the in-memory cache in `state`, which answers reads and wakes the watchers.
"""
