"""The ranks of one server, which succeed or fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed import get_world_group
from vllm.logger import init_logger

import meshrdma

T = TypeVar("T")

logger = init_logger(f"vllm.{__name__}")  # vLLM shows only the loggers below its own.


class WeightsError(meshrdma.MeshError):
    """Every rank raises this at once, with the causes from the ranks that failed."""


class HalfUpdated(WeightsError):
    """The model has a mix of old and new weights, and must not run again."""


def place() -> tuple[int, int]:
    """Return this rank's number, and the number of ranks."""
    group = get_world_group()
    return group.rank_in_group, group.world_size


def together(step: Callable[[], T]) -> list[T]:
    """Run the step, and return every rank's result. Every rank must call this at the same point."""
    try:
        outcome: tuple[T | None, str | None] = step(), None
    except Exception as error:  # Every rank raises it below.
        logger.exception("This rank cannot get the weights.")
        outcome = None, f"{type(error).__name__}: {error}"
    group = get_world_group()
    outcomes: list[Any] = [outcome] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(outcomes, outcome, group=group.cpu_group)
    by_cause: dict[str, list[str]] = {}
    for rank, (_, cause) in enumerate(outcomes):
        if cause is not None:
            by_cause.setdefault(cause, []).append(str(rank))
    if by_cause:
        causes = (f"on rank {', '.join(ranks)}, {cause}" for cause, ranks in by_cause.items())
        raise WeightsError("; ".join(causes))
    return [result for result, _ in outcomes]
