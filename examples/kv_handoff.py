"""A prefill process hands a language model's paged KV cache to a decode process.

Prefill announces each request's blocks. Decode reads them in one transfer, whose notification lets
prefill reuse them. Needs torch and transformers 5.27 or later, and downloads distilgpt2.
"""

import json
import multiprocessing
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import ctrlplane
import meshrdma

MODEL = "distilbert/distilgpt2"
BLOCK_TOKENS = 4
PREFILL_BLOCKS = 8  # too few for all the prompts, so they must be released and reused
DECODE_BLOCKS = 32
NEW_TOKENS = 12
PROMPTS = [
    "The quickest way to move a tensor from one machine to another is",
    "Once upon a time, in a small town by the sea, there lived an old",
    "A paged cache keeps the keys and values of each request in blocks, so that",
]


def load():
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)


def layer_names(model):
    return [f"kv.{layer}" for layer in range(model.config.n_layer)]


def paged_cache(agent, model, blocks):
    """Allocate one tensor for each layer.

    Its axes are: keys and values, block, token in the block, head, and dimension.
    """
    heads = model.config.n_head
    shape = (2, blocks, BLOCK_TOKENS, heads, model.config.n_embd // heads)
    return [agent.empty(name, shape, model.dtype) for name in layer_names(model)]


def slots(blocks, length):
    """The index that picks a request's tokens out of a layer, in order."""
    positions = torch.arange(length)
    return slice(None), torch.tensor(blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS


def prefill(url):
    model, tokenizer = load()
    with meshrdma.start_peer_agent(url, alias="prefill") as agent:
        cache = paged_cache(agent, model, PREFILL_BLOCKS)
        free, in_use = random.sample(range(PREFILL_BLOCKS), PREFILL_BLOCKS), {}
        agent.connect_to("decode").wait(timeout=300)

        def reclaim():
            request = int(agent.next_notification().wait(timeout=300).payload)
            print(f"prefill: request {request} released blocks {in_use[request]}", flush=True)
            free.extend(in_use.pop(request))

        for request, prompt in enumerate(PROMPTS):
            tokens = tokenizer(prompt, return_tensors="pt").input_ids
            length = tokens.shape[1]
            while len(free) * BLOCK_TOKENS < length:
                reclaim()
            in_use[request] = blocks = [free.pop() for _ in range(0, length, BLOCK_TOKENS)]

            output = model(tokens, logits_to_keep=1)
            for pages, layer in zip(cache, output.cache.layers, strict=True):
                pages[slots(blocks, length)] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
            first_token = output.logits[0, -1].argmax().item()
            agent.notify("decode", json.dumps([request, blocks, length, first_token]).encode())
        while in_use:
            reclaim()


def decode(agent, model):
    """Yields the tokens generated for each request."""
    cache = paged_cache(agent, model, DECODE_BLOCKS)
    for _ in PROMPTS:
        announcement = agent.next_notification().wait(timeout=300)
        request, their_blocks, length, token = json.loads(announcement.payload)
        blocks = random.sample(range(DECODE_BLOCKS), len(their_blocks))

        kv = agent.remote(announcement.peer, layer_names(model))
        kv.read_blocks(
            cache, remote_blocks=their_blocks, local_blocks=blocks, dim=1, notify=b"%d" % request
        ).wait()

        past = DynamicCache()
        for layer, pages in enumerate(cache):
            past.update(*pages[slots(blocks, length)].transpose(1, 2).split(1), layer)
        tokens = [token]
        while len(tokens) < NEW_TOKENS:
            logits = model(torch.tensor([tokens[-1:]]), cache=past).logits
            tokens.append(logits[0, -1].argmax().item())
        yield tokens


def generate_alone(model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)[0, -NEW_TOKENS:].tolist()


if __name__ == "__main__":
    with ctrlplane.embedded() as ctrl, meshrdma.start_peer_agent(ctrl.url, "decode") as agent:
        spawn = multiprocessing.get_context("spawn")
        other = spawn.Process(target=prefill, args=(ctrl.url,), daemon=True)
        other.start()
        model, tokenizer = load()
        for prompt, tokens in zip(PROMPTS, decode(agent, model), strict=True):
            print(f"decode: {prompt + tokenizer.decode(tokens)!r}", flush=True)
            assert tokens == generate_alone(model, tokenizer, prompt)
        other.join()
        assert other.exitcode == 0
    print(f"verified: {len(PROMPTS) * NEW_TOKENS} tokens equal those of one process")
