"""Agents that have scoped tokens work within their scope, and reach no other."""

import os

import numpy as np
import pytest
from typer.testing import CliRunner

import ctrlplane
import meshrdma
from meshrdma._api import start
from meshrdma._cli.main import app
from meshrdma._wireup import contacts
from tests.support.mesh import Mesh
from tests.support.process import Process
from tests.support.waiting import DEADLINE

ADMIN = "the-administrator"
OURS = ctrlplane.scoped_token("ours", token=ADMIN)
READ_ONLY = ctrlplane.scoped_token("ours", read_only=True, token=ADMIN)


@pytest.fixture(scope="module")
def url():
    with ctrlplane.embedded(token=ADMIN) as ctrl:
        yield ctrl.url


@pytest.fixture(params=["control plane", "direct"])
def mesh(request, url):
    with Mesh(url if request.param == "control plane" else None) as mesh:
        yield mesh


@pytest.mark.parametrize("scoped_alias", ["a", "z"])  # The order of aliases decides who dials.
def test_it_links_with_the_administrators_agent_of_its_scope(mesh, scoped_alias):
    scoped = mesh.agent(scoped_alias, scope=None, token=OURS)
    admin = mesh.agent("m", scope="ours", token=ADMIN)
    admin.register_tensor("x", np.arange(3))
    dialler, target = (scoped, admin) if scoped_alias == "a" else (admin, scoped)
    dialler.connect_to(target.alias if mesh.url else target.contact).wait(DEADLINE)
    assert scoped.remote("m", "x").read().wait(DEADLINE).tolist() == [0, 1, 2]


def test_it_reaches_no_agent_of_another_scope(mesh):
    ours = mesh.agent("a", scope=None, token=OURS)
    theirs = mesh.agent("b", scope="theirs", token=ADMIN)
    for one, other in [(ours, theirs), (theirs, ours)]:
        with pytest.raises(meshrdma.AuthError, match="the contact is of scope"):
            one.connect_to(other.contact)
    if mesh.url:
        assert ours.list_agents() == ["a"]
        with pytest.raises(TimeoutError, match="no agent in scope 'ours' has that alias"):
            ours.connect_to("b").wait(0.3)


def test_the_other_end_refuses_an_agent_that_skips_its_own_checks(url, monkeypatch):
    monkeypatch.setattr(start, "check_scope", lambda scope, token: scope)
    monkeypatch.setattr(contacts, "_signature", lambda key, signed: "A" * 22)
    with Mesh(None) as mesh:
        theirs = mesh.agent("b", scope="theirs", token=ADMIN)
        connection = mesh.agent("a", scope="theirs", token=OURS).connect_to(theirs.contact)
        with pytest.raises(meshrdma.AuthError):
            connection.wait(DEADLINE)
    monkeypatch.setattr("ctrlplane._client.client.check_scope", start.check_scope)
    with pytest.raises(meshrdma.AuthError, match="is for scope 'ours', not 'theirs'"):
        meshrdma.start_peer_agent(url, scope="theirs", token=OURS)


def test_a_token_that_does_not_fit_is_refused_at_the_call(mesh):
    with pytest.raises(ValueError, match="is for scope 'ours', not 'theirs'"):
        mesh.agent(scope="theirs", token=OURS)
    with pytest.raises(ValueError, match="cut short or altered"):
        mesh.agent(scope=None, token=OURS[:-3])
    with pytest.raises(meshrdma.AuthError, match="scope 'ours' is read-only"):
        mesh.agent(scope=None, token=READ_ONLY)


def test_a_rank_and_the_doctor_take_the_scope_from_the_environment(url, monkeypatch):
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    for name, value in (variables | {"MESHRDMA_CTRL_URL": url, "MESHRDMA_TOKEN": OURS}).items():
        monkeypatch.setenv(name, value)
    with meshrdma.start_rank_agent():
        result = CliRunner().invoke(app, ["doctor", "--token", READ_ONLY])
    assert f"agents in scope 'ours' at {url}: 1" in result.output


def test_a_job_with_its_own_control_plane_keeps_the_tokens_scope():
    def launch(it):
        os.environ.pop("MESHRDMA_CTRL_URL", None)
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MESHRDMA_TOKEN=OURS)
        with meshrdma.start_rank_agent(), ctrlplane.Client() as client:
            return client.scope, client.list_agents()

    process = Process()
    try:
        assert process.run(launch) == ("ours", ["rank-0"])
    finally:
        process.kill()
