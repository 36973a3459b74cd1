"""Real vLLM servers get their weights from a trainer, and hand KV caches to each other.

1. A prefill server and a decoder start from a folder that has no weights.
2. The one prefills a prompt, and the other decodes it.
3. The trainer publishes a new version, which both take.
4. The trainer leaves, and a second decoder starts from its neighbours.

Each answer is compared with that of transformers. It needs vLLM, and `make vllm-example` runs it on
a machine without a GPU. The only argument is a model's name or folder.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time

import httpx
import torch
import transformers

import ctrlplane
import meshrdma
from meshrdma import weights

PROMPT = "The fastest way to move a tensor from one process to another is"
TOKENS = 12
START_SECONDS = 600


class Server(contextlib.ExitStack):
    def __init__(self, folder, ctrl_url):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = {
            "--kv-transfer-config": {"kv_connector": "MeshConnector", "kv_role": "kv_both"},
            "--weight-transfer-config": {"backend": "meshrdma"},
            "--model-loader-extra-config": {"name": "policy"},
        }
        command = ["vllm", "serve", folder, "--load-format", "meshrdma"]
        command += [f"{name}={json.dumps(value)}" for name, value in options.items()]
        # The rest only makes three small servers fit on one machine.
        command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager"]
        command += ["--max-model-len=512", "--max-num-seqs=4", "--gpu-memory-utilization=0.1"]
        command += ["--kv-cache-memory-bytes=134217728"]
        variables = {"MESHRDMA_CTRL_URL": ctrl_url, "VLLM_SERVER_DEV_MODE": "1"}
        self.log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.process = self.enter_context(
            subprocess.Popen(command, env=os.environ | variables, stdout=self.log, stderr=self.log)
        )
        self.callback(self.process.terminate)
        url = f"http://127.0.0.1:{port}"
        self.http = self.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))

    def wait_until_healthy(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return
            time.sleep(0.2)
        self.log.seek(0)
        sys.exit(f"{self.log.read()}\nA server did not start.")

    def post(self, path, **body):
        reply = self.http.post(path, json=body).raise_for_status()
        return reply.json() if reply.content else None


def generate(prefill, decoder):
    """This is all that a router does."""
    request = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    first = prefill.post(
        "/v1/completions", **request, max_tokens=1, kv_transfer_params={"do_remote_decode": True}
    )
    hand_off = first["kv_transfer_params"]
    reply = decoder.post(
        "/v1/completions", **request, max_tokens=TOKENS, kv_transfer_params=hand_off
    )
    return reply["choices"][0]


def update(server, version):
    info = {"name": "policy", "version": version}
    server.post("/init_weight_transfer_engine", init_info=info)  # It fetches while it serves.
    server.post("/pause")
    server.post("/start_weight_update")
    server.post("/update_weights", update_info=info)
    server.post("/finish_weight_update")
    server.post("/resume")


def verify(what, answer, model):
    tokens = torch.tensor([answer["prompt_token_ids"]])
    for _ in range(TOKENS):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    if answer["token_ids"] != tokens[0, -TOKENS:].tolist():
        sys.exit(f"{what}: {answer['text']!r} is not what transformers generates")
    print(f"{what} verified: {answer['text']!r}", flush=True)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model.config.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        ctrl = stack.enter_context(ctrlplane.embedded())

        with meshrdma.start_peer_agent(ctrl.url, "trainer") as trainer:
            weights.publish(trainer, "policy", model, version=1).wait()
            prefill, decoder = (stack.enter_context(Server(folder, ctrl.url)) for _ in range(2))
            prefill.wait_until_healthy()
            decoder.wait_until_healthy()
            verify("version 1", generate(prefill, decoder), model)

            for parameter in model.parameters():  # This stands for a step of training.
                parameter *= 1 + 0.05 * torch.randn_like(parameter)
            weights.publish(trainer, "policy", model, version=2).wait()
            update(prefill, 2)
            update(decoder, 2)
            verify("version 2", generate(prefill, decoder), model)

        late = stack.enter_context(Server(folder, ctrl.url))
        late.wait_until_healthy()
        verify("a decoder that started without the trainer", generate(prefill, late), model)


if __name__ == "__main__":
    main(*sys.argv[1:])
