"""What a caller asks for, in `update_info`, `init_info` or `--model-loader-extra-config`."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1)]
    version: Annotated[int, Meta(ge=0)] | None = None
    timeout: Annotated[float, Meta(ge=0)] | None = None
    offer: bool = True
    verify: bool = True


def parse(fields: object, what: str) -> Request:
    try:
        return msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        example = '{"name": "policy", "version": 5}'
        raise ValueError(f"{what} is malformed: {error}. An example is {example}") from None
