"""What a worker tells decoders about its weights. Each load reads it after the blocks."""

from typing import Self

import msgspec
import numpy as np
import numpy.typing as npt

from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._loaded import Fingerprint

STAMP_BYTES = 2048


class Stamp(msgspec.Struct, frozen=True):
    weights: Fingerprint
    since: int  # the first epoch in which the worker computed with these weights

    def encode(self) -> npt.NDArray[np.uint8]:
        """The size never changes, so it can replace its predecessor in a registered tensor."""
        return np.frombuffer(msgspec.json.encode(self).ljust(STAMP_BYTES), np.uint8)

    @classmethod
    def decode(cls, data: npt.NDArray[np.uint8]) -> Self:
        try:
            return msgspec.json.decode(data.tobytes(), type=cls)
        except msgspec.DecodeError as error:
            raise Refused("the prefill server's weights have changed during the load") from error
