"""Describes a link in words."""


def encryption_text(encryption: str | None) -> str:
    """`encryption` is a value of `Connection.encryption`."""
    if encryption == "control":
        return "the control socket is encrypted, and RDMA's bytes are not"
    return "everything is encrypted" if encryption == "all" else "nothing is encrypted"
