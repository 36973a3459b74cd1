"""The connector's own error."""


class Refused(ValueError):
    """A hand-off cannot give this server the right KV cache. The message says why."""
