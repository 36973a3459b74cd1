import pytest

from tests.native.building import compile_engine, link_program, run_checked


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    return link_program(
        "stress", compile_engine(tmp_path_factory.mktemp("tsan"), "thread"), "thread"
    )


@pytest.mark.parametrize("transport", ["tcp", "tls", "shm", "mapped"])
def test_thread_sanitizer_finds_no_race_in_the_data_plane(stress, transport):
    output = run_checked([stress, transport, 9], timeout=100, TSAN_OPTIONS="halt_on_error=1")
    assert "ThreadSanitizer" not in output


def test_encrypted_links_leak_nothing_and_touch_no_forbidden_byte(tmp_path):
    sanitizers = "address,undefined"
    stress = link_program("stress", compile_engine(tmp_path, sanitizers), sanitizers)
    assert "Sanitizer" not in run_checked([stress, "tls", 6], timeout=100)
