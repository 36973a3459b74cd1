import pytest

from tests.native.building import compile_engine


@pytest.fixture(scope="package")
def asan_objects(tmp_path_factory):
    return compile_engine(tmp_path_factory.mktemp("asan"), "fuzzer-no-link,address,undefined")
