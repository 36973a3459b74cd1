"""Passes the control plane's address from rank 0 to the other ranks, and their word back.

Rank 0 puts a nonce for its attempt. Each rank asks with that, a nonce of its own and a public key.
Rank 0 answers with an invitation that is encrypted to that key, and the rank confirms with a word
from the invitation. The nonces are needed because a launcher's store can outlive a restart, and the
nodes agree on no number for the attempt.

A token that the ranks were given signs the questions and the answers, and is never sent. Without
one, rank 0 cannot tell a rank from anyone else who can write to the store. It then answers one key
for each rank, and gives up when it sees a second.
"""

import secrets
import time

from meshrdma._errors import AuthError, ControlPlaneError
from meshrdma._launch import messages
from meshrdma._launch.messages import Answer, Invitation, Question, Signer
from meshrdma._launch.ranks import Launch

_POLL_SECONDS = 0.05
_ATTEMPT = "attempt"
_SAME_TOKEN = "give every rank the same token= or MESHRDMA_TOKEN, or give none a token"


def await_invitation(launch: Launch, given_token: str | None, deadline: float) -> Invitation:
    """Ask rank 0 for its control plane. Call `confirm` after joining that."""
    signer, nonce, key = Signer(given_token), secrets.token_bytes(16), messages.own_public_key()
    question_key, answer_key = _keys([launch.rank], "question", "answer")
    while True:
        found = launch.store.read([_ATTEMPT, question_key, answer_key])
        if _ATTEMPT in found:
            question = Question(launch.rank, found[_ATTEMPT], nonce, key)
            answer, is_genuine = signer.decode(found.get(answer_key), Answer)
            if answer is not None and answer.question == question:
                if not is_genuine:
                    raise AuthError(f"ranks 0 and {launch.rank} differ in token; {_SAME_TOKEN}")
                return messages.decrypt(answer)
            if found.get(question_key) != (asked := signer.encode(question)):
                launch.store.put(question_key, asked)
        if time.monotonic() > deadline:
            raise ControlPlaneError(
                f"rank {launch.rank} heard nothing from rank 0 in {launch.timeout:g} s; every rank "
                "must call start_rank_agent, and under Slurm share a home or MESHRDMA_SHARED_DIR"
                + ("" if given_token else ". If rank 0 did start, someone else joined as this rank")
            )
        time.sleep(_POLL_SECONDS)


def confirm(launch: Launch, invitation: Invitation) -> None:
    launch.store.put(f"joined-{launch.rank}", invitation.confirmation.encode())


def invite_all(
    launch: Launch, given_token: str | None, url: str, token: str, deadline: float
) -> None:
    """On rank 0, answer the other ranks until all have joined the control plane at `url`."""
    if not (others := list(range(1, launch.world_size))):
        return
    inviter, waiting = _Inviter(launch, given_token, url, token), others
    try:
        launch.store.put(_ATTEMPT, inviter.attempt)
        while waiting := inviter.serve(waiting):
            if time.monotonic() > deadline:
                raise inviter.failure(waiting)
            time.sleep(_POLL_SECONDS)
        if given_token is None:
            inviter.serve(others)  # The true rank may have asked after an impostor had confirmed.
    finally:
        launch.store.clean_up([_ATTEMPT, *_keys(others, "question", "answer", "joined")])


class _Inviter:
    """What rank 0 has answered in one attempt."""

    def __init__(self, launch: Launch, given_token: str | None, url: str, token: str) -> None:
        self.attempt = secrets.token_hex(16).encode()
        self._launch, self._url, self._signer = launch, url, Signer(given_token)
        self._trusts_signatures = given_token is not None
        self._token_to_send = None if token == given_token else token
        self._seen: dict[int, bytes | None] = {}  # the value that each rank's question last had
        self._public_keys: dict[int, bytes] = {}
        self._confirmations: dict[int, str] = {}
        self._refused: set[int] = set()

    def serve(self, ranks: list[int]) -> list[int]:
        """Answer the new questions of these ranks, and return those that have not confirmed."""
        invited = [rank for rank in ranks if rank in self._confirmations]
        found = self._launch.store.read([*_keys(ranks, "question"), *_keys(invited, "joined")])
        for rank in ranks:
            if (value := found.get(f"question-{rank}")) != self._seen.get(rank):
                self._seen[rank] = value
                self._answer(rank, value)
        joined = {
            rank
            for rank in invited
            if found.get(f"joined-{rank}") == self._confirmations[rank].encode()
        }
        return [rank for rank in ranks if rank not in joined]

    def failure(self, waiting: list[int]) -> Exception:
        if refused := self._refused.intersection(waiting).difference(self._confirmations):
            return AuthError(f"ranks 0 and {min(refused)} differ in token; {_SAME_TOKEN}")
        return ControlPlaneError(
            f"rank {waiting[0]} did not join {self._url} in {self._launch.timeout:g} s; every rank "
            "must call start_rank_agent, and be able to reach that address"
        )

    def _answer(self, rank: int, value: bytes | None) -> None:
        question, is_genuine = self._signer.decode(value, Question)
        if question is None or (question.rank, question.attempt) != (rank, self.attempt):
            return
        if is_genuine:
            answer = self._invite(question)
        else:
            self._refused.add(rank)
            answer = Answer(question, b"")
        self._launch.store.put(f"answer-{rank}", self._signer.encode(answer))

    def _invite(self, question: Question) -> Answer:
        rank, key = question.rank, question.public_key
        if self._public_keys.setdefault(rank, key) != key and not self._trusts_signatures:
            raise AuthError(
                f"two processes have asked for the job's token as rank {rank}, so one is not of "
                "this job; set the same MESHRDMA_TOKEN on every node, and only they can join"
            )
        confirmation = self._confirmations.setdefault(rank, secrets.token_hex(16))
        return messages.encrypt(Invitation(self._url, self._token_to_send, confirmation), question)


def _keys(ranks: list[int], *kinds: str) -> list[str]:
    return [f"{kind}-{rank}" for rank in ranks for kind in kinds]
