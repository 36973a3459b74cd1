"""The plug-in that vLLM loads through the entry point `vllm.general_plugins`."""

import functools


@functools.cache  # vLLM may call it again, and refuses a name that is registered twice.
def register() -> None:
    """Make the KV connector, the weight-transfer backend and the load format known to vLLM."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(
        "MeshConnector", f"{__name__}._kv.connector", "MeshConnector"
    )
