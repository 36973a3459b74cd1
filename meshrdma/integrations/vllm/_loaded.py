"""Which published weights this worker's model has. The KV connector compares that with a peer's."""

# The loader and the weight engine set it. It is empty while the model has a checkpoint's weights.
version = ""
