import subprocess

from tests.cuda import building
from tests.native.building import ROOT


def test_the_declarations_agree_with_nvidias_header():
    headers = [f"-I{ROOT / 'csrc'}", f"-I{building.toolkit_headers()}"]
    subprocess.run(
        ["cc", "-fsyntax-only", *headers, ROOT / "tests/cuda/declarations.c"], check=True
    )
