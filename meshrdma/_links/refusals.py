"""Remembers the runs that the program has disconnected, under whichever alias it knew them."""

RUNS_REMEMBERED = 16_384


class Refusals:
    """The latest refused run ids. Any thread may read it, and the event loop thread changes it."""

    def __init__(self) -> None:
        self.count = 0  # how many refusals there have been
        self._numbers: dict[str, int] = {}  # the count at each run's refusal, oldest first

    def __contains__(self, run: object) -> bool:
        return run in self._numbers

    def add(self, run: str) -> None:
        self.count += 1
        self._numbers.pop(run, None)
        self._numbers[run] = self.count
        if len(self._numbers) > RUNS_REMEMBERED:
            del self._numbers[next(iter(self._numbers))]

    def lift(self, run: str | None, up_to: int) -> None:
        """Allow the run again, unless it was refused after `count` was `up_to`."""
        if run in self._numbers and self._numbers[run] <= up_to:
            del self._numbers[run]
