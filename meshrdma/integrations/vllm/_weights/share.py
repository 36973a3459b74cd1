"""One rank's share of a version, and whether the version fits the model.

vLLM's loaders pass over a missing key, and cut an oversized tensor to size. So a version fits only
if every parameter is written whole, and the ranks together read all of each tensor that they use.
"""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS

from meshrdma import weights
from meshrdma.integrations.vllm._weights.dry_run import Target, dry_run

_PROBLEMS_LISTED = 20

# It has the boxes that a rank reads of each tensor.
Boxes = dict[str, set[tuple[range, ...]]]


class Share:
    """It holds for every version with the same keys, shapes and dtypes."""

    def __init__(self, model: Any, snapshot: weights.Snapshot) -> None:
        self.layout = layout_of(snapshot)
        self.parts, self._targets = dry_run(model, snapshot)
        self._tied = collections.defaultdict[int, list[Target]](list)
        for target in self._targets:
            self._tied[target.identity].append(target)

    def boxes(self) -> Boxes:
        boxes: Boxes = {}
        for part in self.parts:
            boxes.setdefault(part.key, set()).add(part.ranges)
        return boxes

    def idle_twins(self) -> list[str]:
        """Name the layers that get their weight only through a layer that is tied to them."""
        return [
            target.name.rpartition(".")[0]
            for tied in self._tied.values()
            for target in tied
            if not target.written and any(it.written for it in tied)
        ]

    def gaps(self) -> Iterator[str]:
        for tied in self._tied.values():
            if tied[0].is_parameter and tied[0].numel and not any(it.written for it in tied):
                yield f"it has nothing for {tied[0].name!r}"
            for it in tied:
                if 0 < it.written < it.numel:
                    yield (
                        f"it fills only {it.written} of the {it.numel} elements of {it.name!r}, "
                        f"from {sorted(it.keys)}"
                    )

    def broken_ties(self, snapshot: weights.Snapshot) -> Iterator[str]:
        for tied in self._tied.values():
            if len(written := [it for it in tied if it.written]) > 1:
                contents = {frozenset(map(snapshot.digest, it.keys)) for it in written}
                if len(contents) > 1:
                    yield f"{[it.name for it in written]} are tied here, but its values differ"

    def obstacles_to_reloading(self) -> Iterator[str]:
        """The layerwise reload rebuilds a layer from what goes through its `weight_loader`s."""
        rebuilt = {it.name.rpartition(".")[0] for it in self._targets if it.written}
        for it in self._targets:
            layer, _, attribute = it.name.rpartition(".")
            if attribute in SKIP_TENSORS:
                continue
            if it.bypasses_weight_loader:
                yield f"vLLM cannot reload {it.name!r}, which the model loads without weight_loader"
            elif layer in rebuilt and it.numel and not it.written and not it.is_parameter:
                yield f"it has nothing for the buffer {it.name!r}, which vLLM's reload would lose"


def layout_of(snapshot: weights.Snapshot) -> dict[str, tuple[tuple[int, ...], object]]:
    return {key: (tensor.shape, tensor.dtype) for key, tensor in snapshot.items()}


def surpluses(snapshot: weights.Snapshot, by_rank: list[Boxes]) -> Iterator[str]:
    for key, tensor in snapshot.items():
        boxes = {box for rank in by_rank for box in rank.get(key, ())}
        if boxes and sum(math.prod(map(len, box)) for box in boxes) < math.prod(tensor.shape):
            yield f"{key!r} of shape {tensor.shape} is larger than the model's"


def refuse(snapshot: weights.Snapshot, *problems: Iterable[str]) -> None:
    if found := [problem for each in problems for problem in each]:
        more = f"; and {len(found) - _PROBLEMS_LISTED} more" * (len(found) > _PROBLEMS_LISTED)
        listed = "; ".join(found[:_PROBLEMS_LISTED]) + more
        raise ValueError(f"version {snapshot.version} does not fit the model: {listed}")
