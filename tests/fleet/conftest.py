"""Fixtures for tests that run real agents against one server, or against two etcd replicas."""

import logging

import pytest

import ctrlplane
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from tests.support.mesh import Mesh


@pytest.fixture
def client(mesh):
    with ctrlplane.Client(mesh.url, mesh.scope) as client:
        yield client


@pytest.fixture
def own_mesh():
    """A mesh on a control plane that no other test uses."""
    with ctrlplane.embedded() as ctrl, Mesh(ctrl.url) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def replicas(etcd):
    store = etcd.url()
    with ServerThread(Settings(store=store)) as one, ServerThread(Settings(store=store)) as other:
        yield one.url, other.url


@pytest.fixture(params=["sqlite", "etcd"])
def fleet(request, ctrl_url):
    """A mesh and a client. On etcd, the agents use one replica and the client another."""
    urls = request.getfixturevalue("replicas") if request.param == "etcd" else (ctrl_url,) * 2
    with Mesh(urls[0]) as mesh, ctrlplane.Client(urls[1], mesh.scope) as client:
        yield mesh, client


@pytest.fixture(autouse=True)
def _nothing_is_logged_as_an_error(caplog):
    yield
    records = caplog.get_records("call")
    assert not [record.getMessage() for record in records if record.levelno >= logging.ERROR]
