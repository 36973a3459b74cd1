"""The validators of names and labels."""

import pytest

from ctrlplane._schema.arguments import check_labels, check_name


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (3, TypeError, "alias must be a str"),
        (b"a", TypeError, "alias must be a str"),
        ("", ValueError, "empty"),
        ("a\nb", ValueError, "printable"),
        ("\x1b[0m", ValueError, "printable"),
        ("\ud800", ValueError, "printable"),
        ("é" * 129, ValueError, "258 bytes long; the limit is 256"),
    ],
)
def test_bad_names(value, error, message):
    with pytest.raises(error, match=message):
        check_name("alias", value)


def test_names_may_reach_their_limit():
    assert check_name("scope", "x" * 256) == "x" * 256
    assert check_name("region name", "x" * 1024) == "x" * 1024


def test_labels_become_text():
    labels = {"a": 3, "b": True, "c": False, "d": 0.5, "e": ""}
    assert check_labels(labels) == {"a": "3", "b": "true", "c": "false", "d": "0.5", "e": ""}
    assert check_labels(None) == {}


@pytest.mark.parametrize(
    ("labels", "error"),
    [
        (["a"], TypeError),
        ({1: "a"}, TypeError),
        ({"a": None}, TypeError),
        ({"a": "x" * 1025}, ValueError),
        ({str(number): "" for number in range(65)}, ValueError),
    ],
)
def test_bad_labels(labels, error):
    with pytest.raises(error, match="label"):
        check_labels(labels)
