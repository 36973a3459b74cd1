"""Where one worker's layers lie in its memory, in a form that another server can read."""

from typing import Literal, Self

import msgspec

BLOCK_AXIS, HEAD_AXIS, TOKEN_AXIS = range(3)

# A layer keeps every token, only the latest tokens, or one recurrent state for them all.
Kind = Literal["full", "window", "state"]


class View(msgspec.Struct, frozen=True, array_like=True):
    """A strided view of bytes. Its axes are kernel blocks, heads, tokens, and then any content.

    A *head* is whatever tensor parallelism divides among ranks, such as a state's channels.
    """

    region: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def narrow(self, axis: int, start: int, length: int) -> Self:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return type(self)(
            self.region, self.offset + start * self.strides[axis], shape, self.strides
        )


class Layer(msgspec.Struct, frozen=True, array_like=True):
    group: int  # which block table it follows
    kind: Kind
    block_size: int  # the tokens in one block of that table
    packing: str  # all that decides how the content is encoded
    page: View  # whole kernel blocks, which may be packed in any way
    page_has_heads: bool  # whether `page` may be cut along its heads
    # The same bytes in views that may be cut along heads and tokens, if the packing is known.
    parts: list[View]

    @property
    def kernel_block_size(self) -> int:
        return self.block_size if self.kind == "state" else self.page.shape[TOKEN_AXIS]
