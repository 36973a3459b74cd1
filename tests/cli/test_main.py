"""The command's help and version, and its formatting of numbers."""

import importlib.metadata
import sys
from pathlib import Path

import pytest

from ctrlplane._terminal import printable
from meshrdma._cli.units import duration_text, parse_sizes, rate_text, size_text
from tests.cli.support import output_of, run


def test_installed_command_shows_help_without_the_slow_imports():
    done = run(
        sys.executable, "-X", "importtime", Path(sys.executable).with_name("meshrdma"), "--help"
    )
    assert done.returncode == 0
    assert all(command in done.stdout for command in ("demo", "bench", "doctor"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "aiohttp"})


def test_sizes_are_binary_and_read_back():
    sizes = parse_sizes("8, 4k,1MiB,2GB,1025B")
    assert sizes == [8, 4 << 10, 1 << 20, 2 << 30, 1025]
    assert parse_sizes(",".join(map(size_text, sizes))) == sizes


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5M", "4T", "8,,16", "4iB"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_sizes(text)


def test_rounding_up_changes_the_unit():
    assert duration_text(999.9e-6) == "1 ms"
    assert rate_text(999.9e6) == "1 GB/s"


def test_control_characters_are_escaped():
    assert printable("a\x1b[2J\nµ") == "a\\x1b[2J\\nµ"


def test_the_version_and_the_short_help_flag():
    assert output_of("version") == f"{importlib.metadata.version('meshrdma')}\n"
    assert output_of("-h") == output_of("--help")
