"""The hand-off that travels in `kv_transfer_params`, through routers and clients."""

import base64
import hashlib
import hmac
from typing import Annotated, Any, Self

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from meshrdma.integrations.vllm._kv.errors import Refused

PARAMETER = "meshrdma"
_SIGNATURE_BYTES = 32


class Prompt(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """All of a request that decides the KV cache of its first tokens.

    Unless it is compared, a decoder may keep another prompt's KV cache in its prefix cache.
    """

    tokens: Annotated[int, msgspec.Meta(gt=0)]
    text: bytes
    media: bytes | None  # None if this server does not hash its media
    adapter_path: bytes

    @classmethod
    def of(cls, request: Request, tokens: int, config: VllmConfig) -> Self:
        adapter = request.lora_request
        text = _digest([adapter and adapter.lora_name, request.all_token_ids[:tokens]])
        if request.prompt_embeds is not None:
            embeds = request.prompt_embeds[:tokens].contiguous().view(torch.uint8)
            text = _digest([text, embeds.numpy().data.cast("B")])
        settings, media = config.model_config.multimodal_config, None
        if (
            not settings
            or settings.mm_processor_cache_gb
            or config.cache_config.enable_prefix_caching
        ):
            media = _digest(
                [it.identifier for it in request.mm_features if it.mm_position.offset < tokens]
            )
        return cls(tokens, text, media, _digest(adapter and adapter.lora_path))

    def check(self, theirs: Self, *, compares_checkpoints: bool) -> None:
        if self.text != theirs.text or (self.media and theirs.media and self.media != theirs.media):
            raise Refused("kv_transfer_params belongs to another prompt")
        if compares_checkpoints and self.adapter_path != theirs.adapter_path:
            raise Refused("the prefill server has loaded this LoRA adapter from another path")


class HandOff(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The blocks that a prefill server keeps for one request."""

    id: Annotated[str, msgspec.Meta(max_length=32)]
    contact: str  # of the prefill server's scheduler
    seconds: Annotated[float, msgspec.Meta(gt=0)]  # how long it lasts without a renewal
    prompt: Prompt
    epoch: int  # in which the prefill server began to compute it
    tables: list[list[int]]  # one for each cache group
    leases: list[str]  # one for each shard of the manifest

    def seal(self, key: bytes) -> str:
        """Return it as signed text. Unsigned, a client could name another request's blocks."""
        body = msgspec.msgpack.encode(self)
        return base64.b64encode(hmac.digest(key, body, "sha256") + body).decode()

    @classmethod
    def unseal(cls, sealed: Any) -> Self:
        """Parse what `seal` returned. Only `verify` checks the signature."""
        if not isinstance(sealed, str):
            raise Refused(
                f"kv_transfer_params has no text under {PARAMETER!r}; the prefill server must run "
                "MeshConnector, and the router must pass its kv_transfer_params on whole"
            )
        try:
            body = base64.b64decode(sealed, validate=True)[_SIGNATURE_BYTES:]
            return msgspec.msgpack.decode(body, type=cls)
        except (ValueError, msgspec.DecodeError) as error:
            raise Refused(f"kv_transfer_params[{PARAMETER!r}] is malformed: {error}") from error


def verify(sealed: str, key: bytes) -> None:
    """Check the signature of a hand-off that `HandOff.unseal` has accepted."""
    raw = base64.b64decode(sealed)
    signature, body = raw[:_SIGNATURE_BYTES], raw[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(key, body, "sha256")):
        raise Refused("kv_transfer_params was changed after the prefill server signed it")


def asks_for(request: Request, flag: str) -> bool:
    parameters = request.kv_transfer_params
    return isinstance(parameters, dict) and bool(parameters.get(flag))


def _digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()
