import pytest

from tests.integrations.verl.support import Job


@pytest.fixture
def job():
    with Job() as job:
        yield job
