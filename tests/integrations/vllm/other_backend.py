"""Ways to change a server's weights that do not go through meshrdma."""

import torch
from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory


class FromFile(WeightTransferEngine):
    """vLLM's own backends need GPUs. Like them, this one loads a tensor at a time."""

    def parse_update_info(self, update_dict):
        return update_dict

    def init_transfer_engine(self, init_info):
        pass

    def start_weight_update(self):
        pass

    def update_weights(self, update_info):
        self.receive_weights(update_info)

    def receive_weights(self, update_info):
        for pair in reversed(load_file(update_info["path"]).items()):
            self.model.load_weights([pair])

    def finish_weight_update(self):
        pass

    def shutdown(self):
        pass


class Extension:
    """A worker imports this module for this class, and so learns of the backend."""

    def scale_in_place(self, name, factor):
        with torch.no_grad():
            self.get_model().get_parameter(name).data.mul_(float(factor))


WeightTransferEngineFactory.register_engine("from_file", FromFile)
