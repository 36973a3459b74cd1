"""schemathesis sends valid and invalid requests, and checks the responses against /openapi.json."""

import httpx
import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi import checks

import ctrlplane
from ctrlplane._server.http.routes import ROUTES
from tests.support.mesh import Mesh
from tests.support.waiting import eventually

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def schema():
    """The schema of a server that has agents and links in the default scope."""
    with ctrlplane.embedded() as ctrl, Mesh(ctrl.url) as mesh, ctrlplane.Client(ctrl.url) as client:
        client.apply_topology({"links": [{"kind": "full-mesh"}]})
        for alias in "01":
            mesh.agent(alias, scope="default").register_tensor("data", np.zeros(3))
        eventually(lambda: client.topology_status()["up"])
        document = httpx.get(f"{ctrl.url}/openapi.json", trust_env=False).json()
        schema = schemathesis.openapi.from_dict(document)
        schema.config.update(base_url=ctrl.url)
        yield schema


def test_the_document_is_valid_openapi(schema):
    schema.validate()


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_answers_conform(schema, route):
    operation, modes = schema[route.path][route.method], schemathesis.GenerationMode
    strategy = operation.as_strategy(modes.POSITIVE)
    if route.parameters.keys() & {"body", "scope"}:
        strategy |= operation.as_strategy(modes.NEGATIVE)

    @settings(
        max_examples=15,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("wait", None)  # A long poll would really wait.
        case.call_and_validate(checks=CHECKS, proxies={"http": None})

    check()
