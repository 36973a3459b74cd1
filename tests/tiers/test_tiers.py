import types
from pathlib import Path

from tests.tiers import markers, thinning


def test_every_path_that_gets_a_marker_exists():
    paths = {path for each in markers.PATHS.values() for path in each}
    assert [path for path in paths if not (markers.TESTS / path).exists()] == []


def cases(name):
    return [
        types.SimpleNamespace(
            path=Path("test_x.py"),
            originalname=name,
            callspec=types.SimpleNamespace(params={"mode": mode, "size": size}),
        )
        for mode in ("tcp", "local", "local-ring")
        for size in range(5)
    ]


def test_thinning_keeps_one_case_for_each_transport_whatever_other_tests_there_are():
    alone = thinning.one_case_each(cases("test_b"))
    assert [item.callspec.params["mode"].split("-")[0] for item in alone] == ["tcp", "local"]
    assert thinning.one_case_each(cases("test_a") + cases("test_b"))[2:] == alone


def test_no_test_reaches_into_an_agent_except_through_the_hooks():
    private = "._" + "runtime"
    offenders = [
        path.name
        for path in markers.TESTS.rglob("*.py")
        if private in path.read_text().replace(f"meshrdma{private}", "")
    ]
    assert offenders == []
