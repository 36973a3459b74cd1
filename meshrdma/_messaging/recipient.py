"""Records which run a message went to, for a join that later notifies the peers of its parts."""

from meshrdma import _core


class Recipient(str):
    """The alias of one message's recipient, and its run once the message has been posted to one.

    It is a `str` because the engine reads the alias from it. Two messages to one alias may reach
    different runs, so a recipient equals only itself. The event loop thread or the sender sets
    `peer`, and any thread may read it.
    """

    peer: _core.Peer | None = None

    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__
