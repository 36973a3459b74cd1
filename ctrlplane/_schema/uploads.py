"""How a request body that a proxy refuses for its size is sent in parts.

The client cuts the body up, and posts every part but the first to /v1/part. It then makes the
request itself, with the first part as its body and with the header `Ctrlplane-Upload: ID NUMBER`,
which names the last part. So the request takes effect whole or not at all, and the caller's secret,
with which a body begins, is never stored.
"""

from typing import Annotated

from msgspec import Meta, Struct

UPLOAD_HEADER = "Ctrlplane-Upload"
MAX_PART_BYTES = 512 * 2**10  # In base64 this fits nginx's default limit. It fits a value in etcd.
MIN_PART_BYTES = 4 * 2**10  # This holds the longest caller.


class Part(Struct, frozen=True):
    upload: Annotated[str, Meta(pattern="^[0-9a-f]{32}$", max_length=32)]  # a random id
    number: Annotated[int, Meta(ge=1, le=999_999)]
    content: Annotated[bytes, Meta(max_length=MAX_PART_BYTES)]
