"""The code samples of a page of the manual."""

import re

from tests.native.building import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language="python"):
    (path,) = [path for path in PAGES if path.stem == page]
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)


class Page:
    """Runs a page's samples in order, in one namespace. Leaving it proves that none is left."""

    def __init__(self, name, **names):
        self._left, self.names = samples(name), names

    def run_next(self, **names):
        self.names.update(names)
        exec(self._left.pop(0), self.names)
        return self.names

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        assert kind is not None or not self._left, f"never run: {self._left}"
