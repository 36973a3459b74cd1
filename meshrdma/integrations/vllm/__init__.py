"""The plug-in that vLLM loads through the entry point `vllm.general_plugins`."""

import functools
import logging


@functools.cache  # vLLM may call it again, and refuses a name that is registered twice.
def register() -> None:
    """Make the KV connector, the weight-transfer backend and the load format known to vLLM."""
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from meshrdma.integrations.vllm._kv import hooks as kv_hooks
        from meshrdma.integrations.vllm._weights import hooks
        from meshrdma.integrations.vllm._weights.loader import MeshLoader
    except ImportError as error:
        # Every server in this environment loads the plug-in, even one that has no use for it.
        logging.getLogger("meshrdma").warning(
            "meshrdma's plug-in is off, because it is made for vLLM 0.32: %s", error
        )
        return

    KVConnectorFactory.register_connector(
        "MeshConnector", f"{__name__}._kv.connector", "MeshConnector"
    )
    WeightTransferEngineFactory.register_engine(
        "meshrdma", f"{__name__}._weights.engine", "MeshWeightEngine"
    )
    register_model_loader("meshrdma")(MeshLoader)  # vLLM takes no module path for a loader.
    hooks.install()
    kv_hooks.install()
