"""The keys by which two members know each other, and the run ids that those keys are bound to.

The server never reveals the secret in a record. It gives each caller a pair key in its place, which
the record's agent derives again from the name that a dialler gives.
"""

import hashlib

import msgspec


def run_of(owner: str) -> str:
    """Return the id of the run that has this owner secret, so that no other can join under it."""
    return hashlib.sha256(b"run " + owner.encode()).hexdigest()[:32]


def dialler_name(scope: str, alias: str, run: str) -> bytes:
    return msgspec.msgpack.encode((scope, alias, run))


def pair_key(secret: str, dialler: bytes) -> str:
    """Return the key with which one run dials the agent that has `secret`.

    A watch needs one for each record, and keyed BLAKE2 takes a third of the time of an HMAC.
    """
    key = secret.encode()[: hashlib.blake2b.MAX_KEY_SIZE]  # An agent's secret is just that long.
    return hashlib.blake2b(dialler, key=key, digest_size=32).hexdigest()
