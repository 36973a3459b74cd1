"""Packs named tensors into slots of a fixed size, and makes tensors of them again."""

from collections.abc import Iterator

import msgspec
import torch

ALIGNMENT = 16  # No dtype is wider.
MAX_HEADER_BYTES = 256 * 1024


class Piece(msgspec.Struct, array_like=True):
    """The next bytes of a tensor in row-major order, and where they lie in the slot."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class Header(msgspec.Struct, array_like=True):
    """What one slot holds."""

    pieces: list[Piece] = []
    nbytes: int = 0
    is_last: bool = False


def split(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Yield views of at most `limit` bytes, in row-major order. Nothing is copied."""
    if tensor.nbytes <= limit:
        yield tensor
        return
    rows = tensor.view(-1) if tensor.is_contiguous() else tensor
    step = limit // (rows.nbytes // len(rows))
    for start in range(0, len(rows), step or 1):
        yield from split(rows[start : start + step] if step else rows[start], limit)


class Packer:
    """Fills one slot."""

    def __init__(self, slot: torch.Tensor) -> None:
        self.header = Header()
        self._slot = slot
        self._header_bytes = 32  # This covers all but the pieces.

    def add(self, name: str, shape: torch.Size, part: torch.Tensor) -> bool:
        """Copy a part of a tensor in. Return False if the slot or its header has no room."""
        offset = -(-self.header.nbytes // ALIGNMENT) * ALIGNMENT
        end = offset + part.nbytes
        dtype = str(part.dtype).removeprefix("torch.")
        piece = Piece(name, dtype, tuple(shape), offset, part.nbytes)
        header_bytes = self._header_bytes + len(msgspec.msgpack.encode(piece))
        if end > len(self._slot) or header_bytes > MAX_HEADER_BYTES:
            if not self.header.pieces:
                raise ValueError(f"the name of the weight {name[:40]!r}... is too long")
            return False
        self._slot[offset:end].view(part.dtype).view(part.shape).copy_(part)
        self.header.pieces.append(piece)
        self.header.nbytes, self._header_bytes = end, header_bytes
        return True


class Unpacker:
    """Copies the slots of one sync, in order, into tensors that have memory of their own."""

    def __init__(self) -> None:
        self._unfinished: torch.Tensor | None = None
        self._filled = 0

    def add(self, header: Header, slot: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        """Return the tensors that this slot completes."""
        finished = []
        for piece in header.pieces:
            if (tensor := self._unfinished) is None:
                dtype = getattr(torch, piece.dtype)
                tensor = torch.empty(piece.shape, dtype=dtype, device=slot.device)
            end = self._filled + piece.nbytes
            source = slot[piece.offset : piece.offset + piece.nbytes]
            tensor.view(-1).view(torch.uint8)[self._filled : end].copy_(source)
            if end == tensor.nbytes:
                finished.append((piece.name, tensor))
                self._unfinished, self._filled = None, 0
            else:
                self._unfinished, self._filled = tensor, end
        return finished
