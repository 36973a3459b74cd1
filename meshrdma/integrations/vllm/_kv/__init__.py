"""`MeshConnector`, which hands KV caches from prefill servers to decoders.

Each scheduler and each worker has an agent without a control plane.

1. When a prefill request ends, its scheduler keeps the blocks and returns a signed `HandOff`,
   which names them and one lease of each worker (`prefill`).
2. A router passes that to a decoder, whose scheduler renews it while the request waits (`decode`).
3. The decoder's workers fetch the prefill server's `Manifest` once, pair their layers with it
   (`route`), and read the blocks under the leases (`loads`).
4. The decoder's scheduler releases the hand-off, or it expires. The prefill server's workers
   revoke their leases, and only then does vLLM reuse the blocks.

Everything here runs on the thread that steps vLLM's engine or worker, and none of it waits there.
"""
