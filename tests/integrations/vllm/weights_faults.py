"""Methods that vLLM adds to its workers, and that a test calls through /collective_rpc."""

import threading

import torch

from meshrdma import weights


class Faults:
    def fail_once(self, rank, function):
        """Make one rank's next call of a function in `weights`, or of `Fetched.lazy`, raise."""
        owner = weights.Fetched if function == "lazy" else weights
        original = getattr(owner, function)

        def fail(*args, **kwargs):
            setattr(owner, function, original)
            raise MemoryError("the test's fault")

        if self.rank == rank:
            setattr(owner, function, fail)

    def misreport_newest_once(self, rank, version):
        """Have one rank find another newest version, as if it had asked at another moment."""
        original = weights.latest

        def latest(*args, **kwargs):
            weights.latest = original
            return version

        if self.rank == rank:
            weights.latest = latest

    def hold_next_fetch(self):
        """Stop the next fetch after its first bytes, until `release_fetch`."""
        original = weights.fetch
        self.is_held, self.may_go_on = threading.Event(), threading.Event()

        def hold(done, total):
            if done:
                self.is_held.set()
                self.may_go_on.wait(120)

        def fetch(*args, **kwargs):
            weights.fetch = original
            return original(*args, **kwargs, progress=hold)

        weights.fetch = fetch

    def is_fetch_held(self):
        return {"is_held": self.is_held.is_set()}

    def release_fetch(self):
        self.may_go_on.set()

    def repack_linear_layers(self):
        """Do what oneDNN's kernels do, which are not built: compute from a copy of each weight."""
        from vllm.model_executor.layers import utils

        def repack(layer, remove_weight):
            packed = layer.weight.t().clone()
            layer.cpu_linear = lambda x, _, bias: x @ packed + (0 if bias is None else bias)
            if remove_weight:
                layer.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)

        utils.dispatch_cpu_unquantized_gemm = repack
        for layer in self.get_model().modules():
            if hasattr(layer, "cpu_linear"):
                layer.quant_method.process_weights_after_loading(layer)
