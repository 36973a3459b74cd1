"""Reads the credentials for etcd from the environment variables that etcdctl reads."""

import os
import ssl


def tls_context() -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=os.environ.get("ETCDCTL_CACERT"))
        if certificate := os.environ.get("ETCDCTL_CERT"):
            context.load_cert_chain(certificate, os.environ.get("ETCDCTL_KEY"))
    except OSError as error:
        raise ValueError(f"cannot load ETCDCTL_CACERT, _CERT or _KEY: {error}") from error
    return context


def login() -> dict[str, str] | None:
    """Return the body of a request to authenticate, or None if no user is set."""
    if not (name := os.environ.get("ETCDCTL_USER")):
        return None
    if not (password := os.environ.get("ETCDCTL_PASSWORD")):
        name, _, password = name.partition(":")
    if any("\ud800" <= character <= "\udfff" for character in name + password):
        raise ValueError("ETCDCTL_USER and ETCDCTL_PASSWORD must be valid UTF-8")
    return {"name": name, "password": password}
