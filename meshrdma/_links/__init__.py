"""Keeps links to other agents up, and handles the messages on them.

- A `Reconciler` keeps a link up for one alias, across the restarts of the agent that has it.
- A `Peer` is one run of that agent, from its start to its exit. It owns the handles on its regions.
- A `Link` is one control socket and its lanes. A peer has at most one working link at a time.
- A `KnownContact` stands in for the control plane's record of a peer that is known by its contact.

The rest of the agent calls `LinkManager`. All the state here belongs to the event loop thread.
"""
