"""Reports a pull's progress to a function or a bar."""

import contextlib
from collections.abc import Callable, Iterator

from meshrdma.weights._catalogue import Version

Progress = bool | Callable[[int, int], object]


@contextlib.contextmanager
def reporting(
    progress: Progress, version: Version, total: int
) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of bytes that have just arrived."""
    if callable(progress):
        done = 0

        def report(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            progress(done, total)

        yield report
    elif progress:
        from rich import console
        from rich import progress as bars

        columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn())
        figures = (bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
        with bars.Progress(*columns, *figures, console=console.Console(stderr=True)) as bar:
            task = bar.add_task(f"{version.name} v{version.number}", total=total)
            yield lambda nbytes: bar.advance(task, nbytes)
    else:
        yield lambda _: None
