"""The HTTP API refuses what it would otherwise ignore, and leaves a user's own JSON alone."""

import httpx
import msgspec
import pytest

from ctrlplane._schema.protocol import Caller, JoinRequest
from ctrlplane._server.http.routes import ROUTES
from ctrlplane._server.http.unknown_fields import FieldCheck

from .support import owner_of, post, record, regions


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        yield http


def refusal(response):
    assert response.status_code == 400
    return response.json()["message"]


def test_every_route_refuses_unknown_fields_and_query_parameters(http):
    for route in ROUTES:
        if "body" in route.parameters:
            assert "unknown field 'zzz'" in refusal(http.post(route.path, json={"zzz": 1}))
        response = http.request(route.method, route.path, params={"zzz": 1})
        if route.is_open:
            assert response.status_code == 200
        else:
            assert "unknown query parameter 'zzz'" in refusal(response)


def test_the_nearest_name_is_given_and_nothing_is_done(http, client):
    client.apply_topology({"links": [{"kind": "ring"}]})
    job, empty = {"id": "j", "command": "reset"}, {"topology": {"links": []}}
    for response, message in [
        (http.post("/v1/jobs/submit", json={**job, "selector": {}}), "did you mean 'select'?"),
        (http.post("/v1/jobs/submit", json={"id": "j", "comand": "x"}), "did you mean 'command'?"),
        (http.post("/v1/topology", json={**empty, "scopes": "s"}), "did you mean 'scope'?"),
        (http.post("/v1/topology?scope=s", json=empty), "only a JSON body"),
        (http.get("/v1/topology?Scopes=s"), "did you mean 'scope'?"),
        (http.get("/v1/topology?alias=s"), "choose from scope"),
        (http.get("/v1/topology?scope=s&scope=t"), "given twice"),
        (http.request("GET", "/v1/topology", json={"scope": "s"}), "takes no body"),
        (
            http.post("/v1/topology", json={"topology": {"links": [{"kind": "ring", "qp": 2}]}}),
            "at `$.topology.links[0]`, unknown field 'qp'; did you mean 'qp_num'?",
        ),
    ]:
        assert message in refusal(response)
    assert client.job("j") is None
    assert client.get_topology()["links"]


@pytest.mark.parametrize(
    ("path", "name", "message"),
    [
        (["caller"], "epoc", "at `$.caller`, unknown field 'epoc'; did you mean 'epoch'?"),
        (["record", "nics", 0, "ports", 0], "MTU", "`$.record.nics[0].ports[0]`"),
        (["changes", "regions", "r"], "shap", "`$.changes.regions['r']`, unknown field 'shap'"),
        (["changes"], "specs", "unknown field 'specs'"),  # Its name in JSON is `wishes`.
    ],
)
def test_an_unknown_field_is_found_at_any_depth(server, path, name, message):
    it = record("a")
    request = JoinRequest(Caller("default", "a", it.run, owner_of("a")), it, regions("r"))
    inner = body = msgspec.to_builtins(request)
    for step in path:
        inner = inner[step]
    inner[name] = 1
    assert message in refusal(post(server, "/v1/join", body))
    del inner[name]
    assert post(server, "/v1/join", body).status_code == 200


def test_the_json_of_users_is_free(http):
    body = {"id": "j", "command": "c", "args": {"zzz": [{"y": 1}]}, "select": {"zzz": "y"}}
    assert http.post("/v1/jobs/submit", json=body).status_code == 200


def test_a_model_that_cannot_be_checked_is_not_accepted():
    inner = msgspec.defstruct("Inner", [("x", int)])
    for field in (tuple[inner, int], inner | list[inner]):
        with pytest.raises(TypeError, match="cannot be found"):
            FieldCheck(msgspec.defstruct("Outer", [("field", field)]))


def test_a_model_may_hold_one_that_is_sent_as_an_array():
    pair = msgspec.defstruct("Pair", [("x", int), ("y", int)], array_like=True)
    check = FieldCheck(msgspec.defstruct("Outer", [("pair", pair | None)]))
    assert check.mistake_in(b'{"pair": [1, 2]}') is None
    assert "did you mean 'pair'" in check.mistake_in(b'{"pair": [1, 2], "pairs": []}')


def test_the_openapi_document_says_so(http):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    for name in ("SubmitRequest", "Caller", "Port"):
        assert schemas[name]["additionalProperties"] is False
    assert "additionalProperties" not in schemas["JobView"]
