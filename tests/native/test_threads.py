import pytest

from tests.native.building import compile_engine, link_program, run_checked
from tests.support.needs import IS_THOROUGH

ROUNDS = 9 if IS_THOROUGH else 3  # The rounds end in three ways, in turn.


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    return link_program(
        "stress", compile_engine(tmp_path_factory.mktemp("tsan"), "thread"), "thread"
    )


@pytest.mark.parametrize("transport", ["tcp", "tls", "shm", "mapped"])
def test_thread_sanitizer_finds_no_race_in_the_data_plane(stress, transport):
    output = run_checked([stress, transport, ROUNDS], timeout=100, TSAN_OPTIONS="halt_on_error=1")
    assert "ThreadSanitizer" not in output


def test_encrypted_links_leak_nothing_and_touch_no_forbidden_byte(asan_objects):
    stress = link_program("stress", asan_objects, "address,undefined")
    assert "Sanitizer" not in run_checked([stress, "tls", ROUNDS], timeout=100)
