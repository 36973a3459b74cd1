"""The error that the command reports in one line."""


class CommandFailed(RuntimeError):
    """A child process failed, or the bytes that arrived were wrong."""
