"""What a reader or a writer of the launcher's store can learn of a job's token."""

import base64
import json
import os
import time

import pytest

import ctrlplane
import meshrdma
from ctrlplane._schema.tokens import make_scoped
from meshrdma._launch.messages import Answer, Question, Signer
from meshrdma._launch.stores import PrivateFolder
from tests.support.ranks import rank_in, slurm, start
from tests.support.waiting import eventually

TOKEN = "0123456789abcdef-given"


def folder_in(shared):
    return shared / "slurm-0-0-0-0-0"


def ranks_with(mesh, shared, *tokens):
    return [
        rank_in(mesh, slurm(rank, len(tokens), shared) | {"MESHRDMA_TOKEN": token})
        for rank, token in enumerate(tokens)
    ]


def token_of(rank):
    return rank.run(lambda it: os.environ["MESHRDMA_TOKEN"])


def spellings(token):
    """Return the token as text, as hex, and as base64 from each of the three alignments."""
    data = token.encode()
    return [data, data.hex().encode(), *(base64.b64encode(data[n:])[:-4] for n in range(3))]


@pytest.mark.parametrize("kind", ["none", "administrator's", "scoped"])
def test_the_store_never_holds_a_token(mesh, tmp_path, kind):
    given = {"none": "", "administrator's": TOKEN, "scoped": make_scoped(TOKEN, "team")}[kind]
    zero, one, two = ranks = ranks_with(mesh, tmp_path, given, given, given)
    zero.begin(start)
    one.run(start)  # Rank 0 cleans nothing up until rank 2 has come.
    stored = {file.name: file.read_bytes() for file in folder_in(tmp_path).iterdir()}
    two.run(start)
    assert zero.finish() == ["rank-0", "rank-1", "rank-2"]
    [token] = set(map(token_of, ranks))
    assert (token == given) == (kind == "administrator's")
    assert sorted(stored) == ["answer-1", "attempt", "joined-1", "question-1"]
    everything = b"".join(stored.values())
    assert not [it for it in spellings(token) + spellings(given or token) if it in everything]
    assert one.run(lambda it: ctrlplane.Client().list_agents({"rank": 0})) == ["rank-0"]


def test_a_given_token_is_not_even_sent_encrypted(mesh, tmp_path):
    def invitation(it):
        from meshrdma._launch import ranks, rendezvous

        deadline = time.monotonic() + 30
        return rendezvous.await_invitation(ranks.current_launch(30, 0), TOKEN, deadline).token

    zero, one = ranks_with(mesh, tmp_path, TOKEN, TOKEN)
    zero.begin(start)
    assert one.run(invitation) is None


@pytest.mark.parametrize("tokens", [(TOKEN, ""), ("", TOKEN), (TOKEN, "another")])
def test_a_rank_with_another_token_is_refused_and_spoils_nothing(mesh, tmp_path, tokens):
    zero, stranger = ranks_with(mesh, tmp_path, *tokens)
    zero.begin(start)
    with pytest.raises(meshrdma.AuthError, match="ranks 0 and 1 differ in token; give every rank"):
        stranger.run(start)
    answer = json.loads((folder_in(tmp_path) / "answer-1").read_bytes())
    assert answer["message"]["invitation"] == ""
    one = rank_in(mesh, slurm(1, 2, tmp_path) | {"MESHRDMA_TOKEN": tokens[0]})
    assert one.run(start) == zero.finish() == ["rank-0", "rank-1"]


def test_a_rank_with_a_token_takes_no_unsigned_answer(mesh, tmp_path):
    store, anyone = PrivateFolder(folder_in(tmp_path)), Signer(None)
    store.put("attempt", b"1")
    one = rank_in(mesh, slurm(1, 2, tmp_path) | {"MESHRDMA_TOKEN": TOKEN})
    one.begin(start)
    eventually(lambda: store.read(["question-1"]), "the question")
    question, _ = anyone.decode(store.read(["question-1"])["question-1"], Question)
    store.put("answer-1", anyone.encode(Answer(question, b"an invitation")))
    with pytest.raises(meshrdma.AuthError, match="differ in token"):
        one.finish()


def test_a_second_process_that_asks_as_one_rank_fails_the_start(mesh, tmp_path):
    zero, first, two = ranks_with(mesh, tmp_path, "", "", "")
    zero.begin(start)
    first.run(start)
    store = PrivateFolder(folder_in(tmp_path))
    asked = store.read(["question-1"])
    second = rank_in(mesh, slurm(1, 3, tmp_path))
    second.begin(start)
    # If rank 0 has yet to see the first one's confirmation, it gives up now and clears the folder.
    eventually(lambda: store.read(["question-1"]) != asked, "the second question")
    two.begin(start)
    with pytest.raises(meshrdma.AuthError, match=r"two processes .* as rank 1.*MESHRDMA_TOKEN"):
        zero.finish()


def test_a_rank_that_was_invited_may_repeat_a_call_that_has_failed(mesh, tmp_path):
    zero, one = ranks_with(mesh, tmp_path, "", "")
    zero.begin(start)
    with pytest.raises(TypeError, match="misspelt"):
        one.run(lambda it: meshrdma.start_rank_agent(misspelt=1))
    assert one.run(start) == zero.finish() == ["rank-0", "rank-1"]


def test_values_that_are_no_messages_are_ignored(mesh, tmp_path):
    store = PrivateFolder(folder_in(tmp_path))
    for key in ("attempt", "question-1", "answer-1", "joined-1"):
        store.put(key, b'{"message": \xff')
    zero, one = ranks_with(mesh, tmp_path, "", "")
    zero.begin(start)
    assert one.run(start) == zero.finish() == ["rank-0", "rank-1"]


def test_one_node_of_torchrun_does_not_use_its_open_store(mesh, tmp_path):
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": str(tmp_path)}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    zero, one = (rank_in(mesh, job | {"RANK": rank}) for rank in "01")
    zero.begin(start)
    assert one.run(start) == zero.finish() == ["rank-0", "rank-1"]


def test_a_folder_that_others_can_write_to_is_refused(mesh, tmp_path):
    folder_in(tmp_path).mkdir()
    folder_in(tmp_path).chmod(0o777)
    with pytest.raises(meshrdma.ControlPlaneError, match=r"other users .* MESHRDMA_SHARED_DIR"):
        rank_in(mesh, slurm(1, 2, tmp_path)).run(start)


def test_a_read_only_token_starts_no_job(mesh, tmp_path):
    [zero] = ranks_with(mesh, tmp_path, make_scoped(TOKEN, "team", read_only=True))
    with pytest.raises(meshrdma.AuthError, match="read-only"):
        zero.run(start)
