"""Compares our signatures with those of the installed DLSlime."""

import inspect

import dlslime
import pytest
from dlslime.peer_agent import _agent as theirs

import meshrdma
from meshrdma.integrations import dlslime as ours
from meshrdma.integrations.dlslime import _agent, _calls, _future, _memory

# None stands for DLSlime's URL unless MESHRDMA_CTRL_URL is set, and for the best transport.
OUR_DEFAULTS = {"ctrl_url": None, "transport": None}
CLASSES = {
    theirs.PeerAgent: ours.PeerAgent,
    theirs.PeerConnection: ours.PeerConnection,
    theirs.PeerMemoryRegion: _memory.PeerMemoryRegion,
}


def public(kind):
    return [name for name in vars(kind) if not name.startswith("_")]


def parameters(function, defaults=None):
    return [
        (it.name, it.kind, (defaults or {}).get(it.name, it.default))
        for it in inspect.signature(function).parameters.values()
        if it.kind is not it.VAR_KEYWORD
    ]


@pytest.mark.parametrize(("kind", "name"), [(it, name) for it in CLASSES for name in public(it)])
def test_a_member_has_dlslimes_signature(kind, name):
    wanted, given = getattr(kind, name), getattr(CLASSES[kind], name)
    if isinstance(wanted, property):
        assert isinstance(given, property)
    else:
        assert parameters(given) == parameters(wanted, OUR_DEFAULTS)


@pytest.mark.parametrize("name", ["PeerAgent", "start_peer_agent"])
def test_starting_has_dlslimes_signature(name):
    wanted = getattr(dlslime, name)
    assert parameters(getattr(ours, name)) == parameters(wanted, OUR_DEFAULTS)
    assert parameters(meshrdma.start_peer_agent)[:4] == parameters(wanted, OUR_DEFAULTS)
    assert inspect.signature(wanted).parameters["ctrl_url"].default == _agent.DEFAULT_URL


@pytest.mark.parametrize("name", public(theirs.PeerAgent))
def test_meshrdmas_own_agent_takes_every_argument(name):
    wanted = parameters(getattr(theirs.PeerAgent, name), OUR_DEFAULTS)[1:]
    method = getattr(meshrdma.PeerAgent, name)
    if hasattr(_calls, name):
        assert parameters(getattr(_calls, name))[1:] == wanted
        assert hasattr(method, "__wrapped__") or not callable(method), "it never tries _calls"
    else:
        if name in ("read", "write"):  # These are in C, and pass their keywords on.
            method = getattr(meshrdma.PeerAgent, f"_{name}")
        taken = inspect.signature(method, follow_wrapped=False).parameters
        assert {it[0] for it in wanted} <= taken.keys()


def test_meshrdmas_own_connection_has_every_member():
    assert set(public(theirs.PeerConnection)) <= set(dir(meshrdma.Connection))


@pytest.mark.parametrize("name", [it for it in dir(dlslime) if it.endswith("Future")])
def test_the_future_has_every_method(name):
    assert set(public(getattr(dlslime, name))) <= set(dir(_future.Future))


@pytest.mark.parametrize("name", [it for it in dir(dlslime) if it.endswith(("Endpoint", "Pool"))])
@pytest.mark.parametrize("module", [meshrdma, ours])
def test_a_raw_class_names_what_to_use(module, name):
    with pytest.raises(ImportError, match=f"{name}; use "):
        getattr(module, name)
