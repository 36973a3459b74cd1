"""Every public name has an example that runs, and docs/api.md is what the docstrings give."""

import doctest
import os
from unittest import mock

import pytest

from scripts import api_reference

NAMES = {name: value for _, name, value in api_reference.public_names()}


def test_the_page_is_up_to_date():
    assert api_reference.PAGE.read_text() == api_reference.render(), "run make docs"


@pytest.fixture
def scene():
    with mock.patch.dict(os.environ):
        exec(api_reference.SCENE, names := {})
        with names["ctrl"], names["client"], names["other"], names["agent"]:
            yield names


@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs_as_printed(name, scene):
    example = doctest.DocTestParser().get_doctest(NAMES[name].__doc__, scene, name, None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.IGNORE_EXCEPTION_DETAIL).run(example)
    assert outcome.attempted > 0
    assert outcome.failed == 0
