"""A trainer, the calls of an update, and faults that a test can inject into one worker."""

import contextlib
import secrets

import meshrdma
from meshrdma import weights
from tests.integrations.vllm import models
from tests.integrations.vllm.servers import Server
from tests.support.waiting import DEADLINE

PROMPT = models.prompt(70)


def server(folder, ctrl_url, *, load=None, env=None, **options):
    """Start a server that takes updates. With `load`, it starts from a published version."""
    if load is not None:
        options |= {"load_format": "meshrdma", "model_loader_extra_config": load}
    return Server(
        folder,
        env={"MESHRDMA_CTRL_URL": ctrl_url, "VLLM_SERVER_DEV_MODE": "1"} | (env or {}),
        **{
            "weight_transfer_config": {"backend": "meshrdma"},
            "worker_extension_cls": f"{__package__}.weights_faults.Faults",
        }
        | options,
    )


def weightless(folder, config):
    """Make a model's folder that has only its configuration."""
    config.architectures = [type(models.build(config)).__name__]
    config.save_pretrained(folder)
    return folder


class Trainer(contextlib.ExitStack):
    """It publishes models of one configuration, under a name of its own."""

    def __init__(self, ctrl_url, config):
        super().__init__()
        self.config, self.name = config, f"policy-{secrets.token_hex(4)}"
        self.agent = self.enter_context(meshrdma.start_peer_agent(ctrl_url))

    def publish(self, version, change=None, **options):
        """Publish the model that has the version as its seed, and return that model.

        `change` takes the state, and returns what is published in its place.
        """
        model = models.build(self.config, seed=version)
        state = change(model.state_dict()) if change else model
        weights.publish(self.agent, self.name, state, version=version, **options).wait(DEADLINE)
        return model

    def info(self, version=None, **fields):
        return {"name": self.name, "version": version} | fields


def update(server, info, *, pause=True):
    with contextlib.ExitStack() as stack:
        if pause:
            server.post("/pause")
            stack.callback(server.post, "/resume")
        server.post("/start_weight_update")
        server.post("/update_weights", {"update_info": info})
        server.post("/finish_weight_update", {})


def prefetch(server, info):
    server.post("/init_weight_transfer_engine", {"init_info": info})


def call(server, method, *args):
    return server.post("/collective_rpc", {"method": method, "args": args})["results"]


def status(server):
    return call(server, "meshrdma_weights")


def assert_serves(server, model, prompt=PROMPT):
    got, expected = server.complete(prompt), models.generate(model, prompt)
    assert got.matches(expected), (got[:2], expected[:2])
