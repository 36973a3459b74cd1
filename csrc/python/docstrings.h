/* The docstrings of the public types that are written in C. docs/api.md is generated from them. */
#pragma once

#define DOC_AGENT_READ                                                                             \
    "read($self, /, peer, assignments, stream=None, timeout=None, lease=None)\n--\n\n"             \
    "Copy byte ranges of a peer's regions into this agent's regions.\n\n"                          \
    "The whole batch is checked before any byte moves. Each assignment is one of these "           \
    "tuples:\n\n"                                                                                  \
    "- `(name, local_offset, remote_offset, length)`, where both sides use the same name;\n"       \
    "- `(local_name, remote_name, local_offset, remote_offset, length)`;\n"                        \
    "- `(local_handle, remote_handle, remote_offset, local_offset, length)`, in which the "        \
    "remote\n"                                                                                     \
    "  offset comes first.\n\n"                                                                    \
    "Example:\n"                                                                                   \
    "    >>> _ = agent.register_tensor(\"out\", out := np.zeros(2, np.int32))\n"                   \
    "    >>> agent.read(\"prefill\", [(\"out\", \"kv\", 0, 16, 8)]).wait()\n"                      \
    "    >>> out.tolist()\n"                                                                       \
    "    [4, 5]"

#define DOC_AGENT_WRITE                                                                            \
    "write($self, /, peer, assignments, stream=None, timeout=None, lease=None)\n--\n\n"            \
    "Copy byte ranges of this agent's regions into a peer's. Assignments are as for `read`.\n\n"   \
    "Example:\n"                                                                                   \
    "    >>> _ = agent.register_tensor(\"nines\", np.full(2, 9, np.int32))\n"                      \
    "    >>> agent.write(\"prefill\", [(\"nines\", \"kv\", 0, 0, 8)]).wait()\n"                    \
    "    >>> cache[0].tolist()\n"                                                                  \
    "    [9, 9, 2, 3]"

#define DOC_TRANSFER                                                                               \
    "An operation that is under way, such as a read, a write or a receive.\n\n"                    \
    "It makes progress whether or not anyone waits for it, and its local buffer belongs to it\n"   \
    "until it is done. Any thread may use it. It can be awaited; cancelling the task cancels\n"    \
    "the transfer, and the task ends once the buffer is yours again.\n\n"                          \
    "Example:\n"                                                                                   \
    "    >>> async def fetch():\n"                                                                 \
    "    ...     return await agent.remote(\"prefill\", \"kv\")[0].read()\n"                       \
    "    >>> asyncio.run(fetch()).tolist()\n"                                                      \
    "    [0, 1, 2, 3]"

#define DOC_TRANSFER_WAIT                                                                          \
    "wait($self, /, timeout=None)\n--\n\n"                                                         \
    "Block until the transfer is done. Return its result, or raise its error.\n\n"                 \
    "If `timeout` seconds run out, this raises `TimeoutError` and the transfer goes on.\n\n"       \
    "Example:\n"                                                                                   \
    "    >>> agent.remote(\"prefill\", \"kv\")[0].read().wait(timeout=10).tolist()\n"              \
    "    [0, 1, 2, 3]"

#define DOC_TRANSFER_EXCEPTION                                                                     \
    "exception($self, /, timeout=None)\n--\n\n"                                                    \
    "Block as `wait` does, but return the transfer's error, or None, instead of raising\n"         \
    "it.\n\n"                                                                                      \
    "Example:\n"                                                                                   \
    "    >>> error = agent.next_notification(timeout=0).exception()\n"                             \
    "    >>> isinstance(error, meshrdma.TransferTimeout)\n"                                        \
    "    True"

#define DOC_TRANSFER_DONE                                                                          \
    "done($self, /)\n--\n\n"                                                                       \
    "Return whether the transfer has succeeded, failed or been cancelled. It never blocks.\n\n"    \
    "Example:\n"                                                                                   \
    "    >>> agent.next_notification().done()\n"                                                   \
    "    False"

#define DOC_TRANSFER_CANCEL                                                                        \
    "cancel($self, /)\n--\n\n"                                                                     \
    "Stop the transfer. Return False if it is too late for that.\n\n"                              \
    "The buffer is yours again once the transfer is done. A cancelled read does not wait for\n"    \
    "the peer's threads. A cancelled write is done when the peer has answered, so that no byte\n"  \
    "of it lands later. A write with a lease does not wait, since the lease protects its "         \
    "owner.\n\n"                                                                                   \
    "Example:\n"                                                                                   \
    "    >>> agent.recv(\"prefill\", bytearray(8)).cancel()\n"                                     \
    "    True"

#define DOC_TRANSFER_ADD_DONE_CALLBACK                                                             \
    "add_done_callback($self, callback, /)\n--\n\n"                                                \
    "Call `callback(transfer)` once the transfer is done.\n\n"                                     \
    "It runs on the agent's callback thread, or at once on this thread if the transfer is\n"       \
    "done.\n\n"                                                                                    \
    "Example:\n"                                                                                   \
    "    >>> finished = queue.Queue()\n"                                                           \
    "    >>> agent.notify(\"prefill\", b\"\").add_done_callback(finished.put)\n"                   \
    "    >>> finished.get()\n"                                                                     \
    "    <Transfer done>"

#define DOC_TRANSFER_IMM_DATA                                                                      \
    "imm_data($self, /)\n--\n\n"                                                                   \
    "Return the number that a finished `imm_recv` has received. That is also its result.\n\n"      \
    "Example:\n"                                                                                   \
    "    >>> _ = agent.register_tensor(\"kv\", np.zeros(12, np.int32))\n"                          \
    "    >>> other.write_with_imm(\"decode\", [(\"kv\", 0, 0, 48)], imm_data=7).wait()\n"          \
    "    >>> _ = (arrival := agent.imm_recv(\"prefill\")).wait()\n"                                \
    "    >>> arrival.imm_data()\n"                                                                 \
    "    7"

#define DOC_TRANSFER_PATH                                                                          \
    "How the bytes of a finished read or write travelled. It is None until the transfer is\n"      \
    "done.\n\n"                                                                                    \
    "It is \"host\" for host memory. For device memory it is \"staged\", \"cuda-ipc\",\n"          \
    "\"cuda-direct\", \"dma-buf\" or \"peer-memory\".\n\n"                                         \
    "Example:\n"                                                                                   \
    "    >>> _ = (transfer := agent.remote(\"prefill\", \"kv\").read()).wait()\n"                  \
    "    >>> transfer.path\n"                                                                      \
    "    'host'"

#define DOC_TRANSFER_NBYTES                                                                        \
    "The size of a finished transfer in bytes. It is None until the transfer is done.\n\n"         \
    "For a read, a write or a `send` it is what the call was to move, even if it failed. For a\n"  \
    "`recv` it is what was received, for a join the sum over its parts, and otherwise 0.\n\n"      \
    "Example:\n"                                                                                   \
    "    >>> _ = (transfer := agent.remote(\"prefill\", \"kv\").read()).wait()\n"                  \
    "    >>> transfer.nbytes\n"                                                                    \
    "    48"

#define DOC_TRANSFER_DURATION                                                                      \
    "The seconds from a transfer's submission to its end. It is None until the transfer is\n"      \
    "done.\n\n"                                                                                    \
    "It does not depend on when you look. A join counts from the submission of its first "         \
    "part.\n\n"                                                                                    \
    "Example:\n"                                                                                   \
    "    >>> _ = (transfer := agent.remote(\"prefill\", \"kv\").read()).wait()\n"                  \
    "    >>> transfer.duration > 0\n"                                                              \
    "    True"

#define DOC_LOCAL_REGION                                                                           \
    "A handle on one of this agent's registrations. It is stale once that registration\n"          \
    "ends.\n\n"                                                                                    \
    "Example:\n"                                                                                   \
    "    >>> isinstance(other.get_handle(\"kv\"), meshrdma.LocalRegion)\n"                         \
    "    True"

#define DOC_LOCAL_REGION_NAME                                                                      \
    "The name under which the region was registered.\n\n"                                          \
    "Example:\n"                                                                                   \
    "    >>> other.get_handle(\"kv\").name\n"                                                      \
    "    'kv'"

#define DOC_LOCAL_REGION_NBYTES                                                                    \
    "The region's length in bytes, from its lowest element to the end of its highest.\n\n"         \
    "Example:\n"                                                                                   \
    "    >>> other.get_handle(\"kv\").nbytes\n"                                                    \
    "    48"

#define DOC_NOTIFICATION                                                                           \
    "What a peer sent with `notify`: a named tuple of its alias and the bytes.\n\n"                \
    "Example:\n"                                                                                   \
    "    >>> other.notify(\"decode\", b\"ready\").wait()\n"                                        \
    "    >>> peer, payload = agent.next_notification().wait()"

#define DOC_NOTIFICATION_PEER                                                                      \
    "The alias of the agent that sent the notification.\n\n"                                       \
    "Example:\n"                                                                                   \
    "    >>> other.notify(\"decode\", b\"ready\").wait()\n"                                        \
    "    >>> agent.next_notification().wait().peer\n"                                              \
    "    'prefill'"

#define DOC_NOTIFICATION_PAYLOAD                                                                   \
    "The bytes of the notification.\n\n"                                                           \
    "Example:\n"                                                                                   \
    "    >>> other.notify(\"decode\", b\"ready\").wait()\n"                                        \
    "    >>> agent.next_notification().wait().payload\n"                                           \
    "    b'ready'"

#define DOC_REMOTE_REGION                                                                          \
    "A handle on one of a peer's registrations.\n\n"                                               \
    "It is stale once that registration ends or the peer restarts.\n\n"                            \
    "Example:\n"                                                                                   \
    "    >>> isinstance(agent.get_handle(\"kv\", \"prefill\"), meshrdma.RemoteRegion)\n"           \
    "    True"

#define DOC_REMOTE_REGION_NAME                                                                     \
    "The name under which the region was registered.\n\n"                                          \
    "Example:\n"                                                                                   \
    "    >>> agent.get_handle(\"kv\", \"prefill\").name\n"                                         \
    "    'kv'"

#define DOC_REMOTE_REGION_NBYTES                                                                   \
    "The region's length in bytes, from its lowest element to the end of its highest.\n\n"         \
    "Example:\n"                                                                                   \
    "    >>> agent.get_handle(\"kv\", \"prefill\").nbytes\n"                                       \
    "    48"

#define DOC_REMOTE_REGION_PEER                                                                     \
    "The alias of the agent that owns the region.\n\n"                                             \
    "Example:\n"                                                                                   \
    "    >>> agent.get_handle(\"kv\", \"prefill\").peer\n"                                         \
    "    'prefill'"
