"""The control plane's errors. The client raises the same class as the server did.

ControlPlaneError
  Unreachable    no usable answer; trying again may help
  Unauthorized   the token is missing or wrong
  Forbidden      the token is for another scope, or is read-only
  AliasTaken     a live run holds the alias
  LeaseLost      the server does not know this agent; join again
  Replaced       another run holds the alias now
  Rejected       a malformed request, or one over a limit
  NotFound       no agent has that alias
  Conflict       the job's id names another command
CommandFailed    a job ended without a result

`_code` and `_status` are the error's name in JSON and its HTTP status.
"""

from typing import ClassVar


class ControlPlaneError(RuntimeError):
    """A `Client` could not reach the control plane, or the control plane refused its request.

    Example:
        >>> client.close()
        >>> client.list_agents()
        Traceback (most recent call last):
        ctrlplane.ControlPlaneError: ...
    """

    _code: ClassVar[str] = "internal"
    _status: ClassVar[int] = 500


class Unreachable(ControlPlaneError):
    _code = "unavailable"
    _status = 503


class Unauthorized(ControlPlaneError):
    _code = "unauthorized"
    _status = 401


class Forbidden(ControlPlaneError):
    _code = "forbidden"
    _status = 403


class AliasTaken(ControlPlaneError):
    _code = "alias_taken"
    _status = 409


class LeaseLost(ControlPlaneError):
    _code = "lease_lost"
    _status = 410


class Replaced(ControlPlaneError):
    _code = "replaced"
    _status = 409


class Rejected(ControlPlaneError):
    _code = "rejected"
    _status = 400


class NotFound(ControlPlaneError):
    _code = "not_found"
    _status = 404


class Conflict(ControlPlaneError):
    _code = "conflict"
    _status = 409


class CommandFailed(RuntimeError):
    """A job's handler raised, its agent was lost, or it was cancelled.

    Example:
        >>> _ = (job := client.submit("evaluate")).cancel()
        >>> job.result()
        Traceback (most recent call last):
        ctrlplane.CommandFailed: ...
    """
