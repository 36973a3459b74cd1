"""Translates the control plane client's errors into this package's."""

import contextlib
from collections.abc import Iterator

from ctrlplane._schema import errors as control
from meshrdma._base.shortage import shortage_behind
from meshrdma._errors import AliasInUse, AuthError, ControlPlaneError


@contextlib.contextmanager
def as_mesh_errors() -> Iterator[None]:
    try:
        yield
    except (control.Unauthorized, control.Forbidden) as error:
        raise AuthError(str(error)) from None
    except (control.AliasTaken, control.Replaced) as error:
        raise AliasInUse(str(error)) from None
    except control.ControlPlaneError as error:
        raise ControlPlaneError(explain(error)) from None


def explain(error: Exception) -> str:
    """Describe a failed request, without blaming the control plane for this process's shortage."""
    shortage = shortage_behind(error)
    return str(error) if shortage is None else f"cannot ask the control plane: {shortage}"
