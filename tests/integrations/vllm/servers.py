"""Real `vllm serve` processes."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.integrations.vllm.models import Completion
from tests.support.waiting import eventually

START_SECONDS = 400  # Only a failing test waits this long.
_REQUEST_SECONDS = 120
_LOG_LINES_SHOWN = 120

_DEFAULTS = {
    "host": "127.0.0.1",
    "served_model_name": "model",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "block_size": 32,
    "kv_cache_memory_bytes": 64 * 2**20,
    "gpu_memory_utilization": 0.05,
    "disable_uvicorn_access_log": True,
}

# These lie below the ports that the kernel hands out, so nothing takes one while a server starts.
_ports = itertools.count(20000 + os.getpid() % 100 * 100)
# A test that fails shows the logs of the running servers, and of those that it has closed.
running, closed = [], []


class ExitedEarly(Exception):
    """The server has exited before it was healthy."""


def free_port():
    for port in _ports:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port


class Server:
    """It starts in the background, so that several can start at once. `ready` waits for it.

    Each keyword is an option of `vllm serve`, such as `tensor_parallel_size=2`. True is a bare
    flag, None drops one of the defaults, and a dict becomes JSON.
    """

    def __init__(self, model, *arguments, env=None, port=None, **options):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=_REQUEST_SECONDS, trust_env=False)
        self._log = tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log")  # noqa: SIM115
        if options.get("pipeline_parallel_size", 1) > 1:
            # Later stages get their buffers in a warm-up, which on CPU only a compiled model has.
            traced = {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}
            options = {"enforce_eager": None, "compilation_config": traced} | options
        flags = _flags(_DEFAULTS | {"port": self.port} | options)
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "vllm", "serve", str(model), *flags, *arguments],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self.pid = self._process.pid
        self._final_log = None
        running.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def ready(self):
        def is_healthy():
            if (status := self._process.poll()) is not None:
                raise ExitedEarly(f"vllm serve exited with {status}:\n{self.log_tail()}")
            try:
                return self.http.get("/health").is_success
            except httpx.TransportError:
                return False

        eventually(is_healthy, f"the health of {self.url}", START_SECONDS)
        return self

    # Requests

    def post(self, path, body=None, **query):
        """Return the reply's JSON. An error status raises, with the reply's text."""
        reply = self.http.post(path, json=body, params=query)
        if reply.is_error:
            message = f"{path} gave {reply.status_code}: {reply.text}"
            raise httpx.HTTPStatusError(message, request=reply.request, response=reply)
        return reply.json() if reply.content else None

    def complete(self, prompt, count=8, **fields):
        """Return the greedy completion of some token ids. `fields` go into the request's body."""
        reply = self.post("/v1/completions", completion_request(prompt, count, **fields))
        choice = reply["choices"][0]
        return Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], reply)

    def metric(self, name, **labels):
        """Return the sum of the samples in /metrics with that name and those labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [it for family in families for it in family.samples if it.name == name]
        assert samples, f"there is no metric {name}"
        return sum(it.value for it in samples if labels.items() <= it.labels.items())

    # The processes

    def processes(self):
        """Return the server's live processes, including those whose parent has died."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getpgid(process.pid) == self.pid and process.status() != "zombie":
                    found.append(process)
        return found

    def freeze(self):
        os.killpg(self.pid, signal.SIGSTOP)
        eventually(lambda: all(it.status() == "stopped" for it in self.processes()), "the freeze")

    def thaw(self):
        os.killpg(self.pid, signal.SIGCONT)

    def stop(self):
        """Ask the server to shut down, and wait until all its processes have."""
        self._process.terminate()
        eventually(lambda: not self.processes(), "the shutdown", _REQUEST_SECONDS)
        self._process.wait()

    def kill(self):
        if self.processes():
            os.killpg(self.pid, signal.SIGKILL)
            eventually(lambda: not self.processes(), "the end of the server")
        self._process.wait()

    def close(self):
        if self in running:
            running.remove(self)
            closed.append(self)
            self.kill()
            self.http.close()
            self._final_log = self.log()
            self._log.close()

    def log(self):
        if self._final_log is not None:
            return self._final_log
        return Path(self._log.name).read_text(errors="replace")

    def log_tail(self):
        """Return the end of the log, after the exceptions that came before it."""
        lines = self.log().splitlines()
        causes = [it for it in lines[:-_LOG_LINES_SHOWN] if re.search(r"\w+Error: ", it)]
        return "\n".join([*causes[-10:], *lines[-_LOG_LINES_SHOWN:]])


def completion_request(prompt, count=8, **fields):
    return {
        "model": "model",
        "prompt": prompt,
        "max_tokens": count,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    } | fields


@contextlib.contextmanager
def serving(*servers):
    """Wait until the servers are all healthy, and close them at the end."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        yield [server.ready() for server in servers]


def _flags(options):
    for name, value in options.items():
        if value is not None:
            yield f"--{name.replace('_', '-')}"
            if value is not True:
                yield json.dumps(value) if isinstance(value, dict) else str(value)
