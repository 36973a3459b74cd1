"""The hand-off that travels in `kv_transfer_params`, through routers and clients."""

import array
import base64
import hashlib
import hmac
from typing import Annotated, Any, Self

import msgspec
import torch
from vllm.v1.request import Request

from meshrdma.integrations.vllm._kv.errors import Refused

PARAMETER = "meshrdma"
_SIGNATURE_BYTES = 32


class HandOff(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The blocks that a prefill server keeps for one request."""

    id: Annotated[str, msgspec.Meta(max_length=32)]
    contact: str  # of the prefill server's scheduler
    seconds: Annotated[float, msgspec.Meta(gt=0)]  # how long it lasts without a renewal
    tokens: Annotated[int, msgspec.Meta(gt=0)]
    digest: bytes  # of those first tokens of the prompt
    tables: list[list[int]]  # one for each cache group
    leases: list[str]  # one for each shard of the manifest

    def seal(self, key: bytes) -> str:
        """Return it as signed text. Unsigned, a client could name another request's blocks."""
        body = msgspec.msgpack.encode(self)
        return base64.b64encode(hmac.digest(key, body, "sha256") + body).decode()

    @classmethod
    def unseal(cls, sealed: Any, key: bytes | None = None) -> Self:
        """Parse what `seal` returned. The signature is checked only if there is a key."""
        if not isinstance(sealed, str):
            raise Refused(
                f"kv_transfer_params has no text under {PARAMETER!r}; the prefill server must run "
                "MeshConnector, and the router must pass its kv_transfer_params on whole"
            )
        try:
            raw = base64.b64decode(sealed, validate=True)
            signature, body = raw[:_SIGNATURE_BYTES], raw[_SIGNATURE_BYTES:]
            hand_off = msgspec.msgpack.decode(body, type=cls)
        except (ValueError, msgspec.DecodeError) as error:
            raise Refused(f"kv_transfer_params[{PARAMETER!r}] is malformed: {error}") from error
        if key is not None and not hmac.compare_digest(signature, hmac.digest(key, body, "sha256")):
            raise Refused("kv_transfer_params was changed after the prefill server signed it")
        return hand_off


def asks_for(request: Request, flag: str) -> bool:
    parameters = request.kv_transfer_params
    return isinstance(parameters, dict) and bool(parameters.get(flag))


def digest_of(request: Request, tokens: int) -> bytes:
    """Hash all that decides the KV cache of a prompt's first tokens.

    Without this check, a decoder would keep another prompt's KV cache in its prefix cache.
    """
    media = [
        (it.identifier, it.mm_position.offset)
        for it in request.mm_features
        if it.mm_position.offset < tokens
    ]
    adapter = request.lora_request and request.lora_request.lora_name
    digest = hashlib.sha256(msgspec.msgpack.encode((tokens, adapter, media)))
    digest.update(array.array("q", request.all_token_ids[:tokens]))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds[:tokens].contiguous().view(torch.uint8).numpy())
    return digest.digest()
