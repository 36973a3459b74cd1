"""Passes the control plane's address from rank 0 to the other ranks, and their word back.

A launcher's store can outlive a restart, and the nodes agree on no number for the attempt. So no
value is trusted unless it carries the reader's own fresh nonce. Each rank asks with its nonce, rank
0 answers under that with the address and a nonce of its own, and the rank confirms with that one.
"""

import secrets
import time

import msgspec
from msgspec import Struct

from meshrdma._errors import ControlPlaneError
from meshrdma._launch.ranks import Launch

_POLL_SECONDS = 0.05


class Invitation(Struct, frozen=True):
    url: str
    token: str
    nonce: str


def await_invitation(launch: Launch, deadline: float) -> Invitation:
    """Ask rank 0 for its control plane. Call `confirm` after joining that."""
    nonce = secrets.token_hex(16).encode()
    question, answer = f"question-{launch.rank}", _answer_key(nonce)
    while answer not in (found := launch.read([question, answer])):
        if time.monotonic() > deadline:
            raise ControlPlaneError(
                f"rank {launch.rank} heard nothing from rank 0 in {launch.timeout:g} s; every rank "
                "must call start_rank_agent, and under Slurm share a home or MESHRDMA_SHARED_DIR"
            )
        if found.get(question) != nonce:  # A rank 0 that gives up removes the questions.
            launch.put(question, nonce)
        time.sleep(_POLL_SECONDS)
    return msgspec.json.decode(found[answer], type=Invitation)


def confirm(launch: Launch, invitation: Invitation) -> None:
    launch.put(f"joined-{launch.rank}", invitation.nonce.encode())


def invite_all(launch: Launch, url: str, token: str, deadline: float) -> None:
    """On rank 0, answer the other ranks until all have joined the control plane."""
    invitation = Invitation(url, token, secrets.token_hex(16))
    nonce, answered = invitation.nonce.encode(), set[str]()
    waiting = others = list(range(1, launch.world_size))
    try:
        while waiting:
            found = launch.read(_keys_of(waiting))
            waiting = [rank for rank in waiting if found.get(f"joined-{rank}") != nonce]
            questions = filter(None, (found.get(f"question-{rank}") for rank in waiting))
            for key in set(map(_answer_key, questions)) - answered:
                answered.add(key)
                launch.put(key, msgspec.json.encode(invitation))
            if waiting:
                if time.monotonic() > deadline:
                    raise ControlPlaneError(
                        f"rank {waiting[0]} did not join {url} in {launch.timeout:g} s; every rank "
                        "must call start_rank_agent, and be able to reach that address"
                    )
                time.sleep(_POLL_SECONDS)
    finally:
        launch.clean_up([*answered, *_keys_of(others)])


def _keys_of(ranks: list[int]) -> list[str]:
    return [f"{kind}-{rank}" for rank in ranks for kind in ("question", "joined")]


def _answer_key(nonce: bytes) -> str:
    return f"answer-{nonce.hex()[:64]}"  # Whatever the store holds, this is a safe file name.
