"""vLLM's scheduler for GPUs, which plans a step before it has the output of the last one.

A stand-in for the model writes each token into its slot, and checks all earlier slots.
"""

import collections
import copy
import itertools
import random
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.integrations.vllm import kv_engines
from tests.integrations.vllm.kv_engines import BLOCKS, LAYERS, Engine, attention
from tests.support.waiting import eventually

pytestmark = pytest.mark.vllm_ci

config = kv_engines.config

BLOCK = 16
SAMPLED = 500
_ids = itertools.count()


class Stepper:
    def __init__(self, engine):
        self.engine, self.outputs = engine, []
        config = engine.config
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = BLOCKS, BLOCK
        with mock.patch.object(KVConnectorFactory, "create_connector") as create:
            create.return_value = engine.scheduler
            manager = StructuredOutputManager(config)
            self.scheduler = AsyncScheduler(config, engine.cache, manager, BLOCK)
        assert self.scheduler.defer_block_free
        self._aggregator, self._in_flight = KVOutputAggregator(engine.tp), collections.deque()

    def add(self, prompt, count, parameters):
        sampling = SamplingParams(max_tokens=count, extra_args={"kv_transfer_params": parameters})
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        request = Request(f"r{next(_ids)}", prompt, sampling, None, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def step(self):
        planned = self.scheduler.schedule()
        names = list(planned.num_scheduled_tokens)
        sampled = [self._compute(it, planned.num_scheduled_tokens[it]) for it in names]
        index = {name: at for at, name in enumerate(names)}
        outputs = [
            ModelRunnerOutput(names, index, sampled, kv_connector_output=self._poll(it, planned))
            for it in self.engine.workers
        ]
        self._in_flight.append((planned, self._aggregator.aggregate(outputs)))
        if len(self._in_flight) == 2:
            for batch in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.outputs += batch.outputs

    def holds_nothing(self):
        free = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return not self.scheduler.requests and free == BLOCKS - 1

    def _compute(self, name, count):
        request = self.scheduler.requests[name]
        stop = request.num_computed_tokens
        tokens = torch.tensor((request.prompt_token_ids + [SAMPLED] * stop)[:stop]).float()
        table = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(name)[0])
        blocks, slots = table[torch.arange(stop) // BLOCK], torch.arange(stop) % BLOCK
        for caches, layer in itertools.product(self.engine.caches, LAYERS):
            cache = caches[layer].transpose(1, 2)
            cache[blocks[-count:], slots[-count:]] = tokens[-count:, None, None]
            assert (cache[blocks, slots] == tokens[:, None, None]).all(), "a wrong KV cache"
        return [] if request.is_prefill_chunk else [SAMPLED]

    @staticmethod
    def _poll(worker, planned):
        worker.bind_connector_metadata(planned.kv_connector_metadata)
        worker.start_load_kv(None)
        results = worker.get_transfer_results(planned.finished_req_ids)
        return KVConnectorOutput(
            **vars(results), kv_connector_worker_meta=worker.build_connector_worker_meta()
        )


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_aborts_and_lost_hand_offs_at_every_stage(config, policy):
    config, chance = copy.deepcopy(config), random.Random(0)
    config.scheduler_config.async_scheduling = True
    config.kv_transfer_config.kv_load_failure_policy = policy
    kv_cache_utils.init_none_hash(sha256)
    spec = {"dtype": torch.float32}
    with (
        Engine(config, attention(**spec)) as first,
        Engine(config, attention(tp=2, **spec), tp=2) as second,
    ):
        source, target = Stepper(first), Stepper(second)
        prompts, decoded = {}, []

        def is_done():
            for _ in range(20):
                if len(prompts) < 150 and len(source.scheduler.requests) < 4:
                    start = [chance.randrange(3)] * 32  # Prompts share prefixes.
                    prompt = start + chance.choices(range(400), k=chance.randrange(40))
                    prompts[source.add(prompt, 1, {"do_remote_decode": True}).request_id] = prompt
                while source.outputs:
                    if (output := source.outputs.pop()).finished:
                        prompt = prompts[output.request_id]
                        decoded.append(target.add(prompt, 4, output.kv_transfer_params))
                if chance.random() < 0.02:
                    first.scheduler.reset_cache()
                for side in source, target:
                    if side.scheduler.requests and chance.random() < 0.05:
                        victim = chance.choice(list(side.scheduler.requests))
                        side.scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
                    side.step()
            is_idle = source.holds_nothing() and target.holds_nothing() and not source.outputs
            return len(prompts) == 150 and is_idle

        eventually(is_done, "the end of all requests")
        ends = collections.Counter(it.status for it in decoded)
        assert ends[RequestStatus.FINISHED_LENGTH_CAPPED] > 50
        assert ends[RequestStatus.FINISHED_ABORTED] > 0
        assert policy == "fail" or not ends[RequestStatus.FINISHED_ERROR]
        assert len(second.workers[0].get_kv_connector_stats().data["bytes_transferred"]) > 50
