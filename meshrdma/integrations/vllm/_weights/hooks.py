"""Wraps methods of vLLM's engine, for what a worker cannot do. Other backends pass through.

- When a worker raises, vLLM leaves the other workers' replies unread, and takes them for the
  replies to later calls. So the workers return their errors, and the engine core raises them.
- Only the engine core can drop what was cached with the old weights, or stop the server.
- Only the front end can wait for a fetch while the workers go on generating, or for a pause.
- Only the engine core can stay paused while it has no weights.
"""

import asyncio
import functools
import weakref
from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMError, VLLMServerError
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore, EngineCoreProc

from meshrdma.integrations.vllm._weights import request
from meshrdma.integrations.vllm._weights.ranks import HalfUpdated, WeightsError, logger
from meshrdma.integrations.vllm._weights.replica import Replica

_POLL_SECONDS = 0.05

_STATUS = "meshrdma_weights"
_WORKERS_METHODS = {
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
}
_OWN_METHODS: dict[str, Callable[..., object]] = {
    "meshrdma_begin": lambda it, init_info: it.begin(request.parse(init_info, "init_info")),
    "meshrdma_poll": Replica.poll,
    _STATUS: lambda it: it.status,
}

# These engine cores have slept at level 2. The value is whether an update has failed since.
_discarded = weakref.WeakKeyDictionary[Any, bool]()


def install() -> None:
    EngineCore.collective_rpc = _wrap_core(EngineCore.collective_rpc)
    EngineCore.sleep = _wrap_sleep(EngineCore.sleep)
    EngineCore.resume_scheduler = _wrap_resume(EngineCore.resume_scheduler)
    AsyncLLM.collective_rpc = _wrap_front_end(AsyncLLM.collective_rpc)


def _is_ours(method: object, vllm_config: Any) -> bool:
    config = vllm_config.weight_transfer_config
    if config is not None and config.backend == "meshrdma":
        return method in (*_WORKERS_METHODS, *_OWN_METHODS)
    return method == _STATUS


def _wrap_front_end(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    async def collective_rpc(
        self: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not _is_ours(method, self.vllm_config):
            return await original(self, method, timeout, args, kwargs)
        try:
            # With a KV connector, blocks are held by steps and hand-offs that a pause waits for.
            has_connector = self.vllm_config.kv_transfer_config is not None
            if method == "update_weights" and has_connector and not await self.is_paused():
                await self.pause_generation(mode="keep", clear_cache=False)
                try:
                    return await original(self, method, timeout, args, kwargs)
                finally:
                    await self.resume_generation()
            if method != "init_weight_transfer_engine" or not (kwargs or {}).get("init_info"):
                return await original(self, method, timeout, args, kwargs)
            tickets = await original(self, "meshrdma_begin", timeout, args, kwargs)
            while not all(await original(self, "meshrdma_poll", timeout, tuple(tickets[:1]))):
                await asyncio.sleep(_POLL_SECONDS)
            return [None] * len(tickets)
        except VLLMError:
            raise
        except Exception as error:
            # After any other type the HTTP server drops the connection, and /resume with it.
            raise VLLMServerError(str(error)) from error

    return collective_rpc


def _wrap_core(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def collective_rpc(
        self: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        def call(name: str, *args: Any, **kwargs: Any) -> list[Any]:
            is_asleep = "weights" in self.model_executor.sleeping_tags
            outcomes = original(self, _in_worker, timeout, (name, is_asleep, *args), kwargs)
            errors = [error for _, error in outcomes if error is not None]
            if any(isinstance(it, HalfUpdated) for it in errors):
                _stop(self)
            if errors:
                raise WeightsError("; ".join(dict.fromkeys(map(str, errors))))
            return [result for result, _ in outcomes]

        if not _is_ours(method, self.vllm_config):
            results = original(self, method, timeout, args, kwargs)
            if method == "reload_weights":
                _discarded.pop(self, None)
            return results
        if method != "update_weights":
            return call(method, *args, **kwargs or {})
        if self in _discarded:
            _discarded[self] = True
        try:
            _prepare_for_update(self, *args, **kwargs or {})
        except Exception:
            # A failure in the workers ends what start_weight_update began, so this one does too.
            original(self, _in_worker, timeout, ("finish_weight_update", False))
            raise
        results = call(method, *args, **kwargs or {})
        _discarded.pop(self, None)
        self.set_weight_version(str(call(_STATUS)[0]["version"]))
        return results

    return collective_rpc


def _wrap_sleep(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def sleep(self: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if level >= 2:
            _discarded.setdefault(self, False)
        return original(self, level, *args, **kwargs)

    return sleep


def _wrap_resume(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def resume_scheduler(self: Any) -> Any:
        if _discarded.get(self):
            raise WeightsError(
                "sleep has discarded the weights and the update has failed, so the server stays "
                "paused; call /resume once an update has succeeded"
            )
        _discarded.pop(self, None)  # The caller has loaded weights in some other way.
        return original(self)

    return resume_scheduler


def _prepare_for_update(core: Any, update_info: object) -> None:
    """Nothing runs between this and the update, so whatever may fail comes first."""
    # This also refuses a list, of which vLLM would give each rank another item, or none.
    request.parse(update_info, "update_info")
    if "weights" in core.model_executor.sleeping_tags:
        raise WeightsError("the weights are asleep; call /wake_up?tags=weights first")
    if not core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
        raise WeightsError("the KV connector cannot drop what it has cached with the old weights")
    core.reset_encoder_cache()


def _stop(core: Any) -> None:
    if isinstance(core, EngineCoreProc):  # It answers this call, and then ends before any step.
        core.input_queue.put_nowait((EngineCoreRequestType.EXECUTOR_FAILED, b""))
    else:
        core.shutdown()


def _in_worker(
    worker: Any, method: str, is_asleep: bool, /, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Return a result and an error. vLLM would take a bare error as one that was raised."""
    try:
        replica = Replica.of(worker.get_model())
        replica.is_asleep = is_asleep
        if method in _OWN_METHODS:
            return _OWN_METHODS[method](replica, *args, **kwargs), None
        return getattr(worker, method)(*args, **kwargs), None
    except WeightsError as error:  # The rank that failed has logged the cause.
        return None, error
    except Exception as error:  # noqa: BLE001 - The engine core raises it.
        logger.exception("%s has failed.", method)
        return None, WeightsError(f"{type(error).__name__}: {error}")
