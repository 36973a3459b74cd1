/* Drives both ends of a shared ring while its counters are overwritten, as a peer could do. */
#include <errno.h>

#include "harness.h"
#include "transports/shm/ring.h"

struct step {
    uint8_t action, end;
    uint16_t length;
    uint32_t value;
};

enum { SEND, RECEIVE, FORGE_PRODUCED, FORGE_CONSUMED, ACTIONS };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct mesh_duplex *duplex = aligned_alloc(MESH_CACHE_LINE, sizeof *duplex);
    memset(duplex, 0, sizeof *duplex);
    struct mesh_pipe *pipes[2] = {mesh_ring_pipe(duplex, MESH_RING_CLIENT, -1),
                                  mesh_ring_pipe(duplex, MESH_RING_SERVER, -1)};
    uint64_t sent[2] = {0}, received[2] = {0};
    bool is_honest = true;
    for (struct step step; size >= sizeof step; data += sizeof step, size -= sizeof step) {
        memcpy(&step, data, sizeof step);
        int end = step.end & 1, action = step.action % ACTIONS;
        if (action >= FORGE_PRODUCED) {
            struct mesh_ring *ring = &duplex->from[end];
            atomic_store(action == FORGE_PRODUCED ? &ring->produced : &ring->consumed,
                         (uint64_t)(int32_t)step.value);
            is_honest = false;
            continue;
        }
        size_t length = 1 + 5 * (size_t)step.length, split = step.value % length;
        uint8_t *bytes = malloc(length);
        struct iovec parts[2] = {{bytes, split}, {bytes + split, length - split}};
        struct mesh_pipe *pipe = pipes[end];
        uint64_t *position = action == SEND ? &sent[end] : &received[end];
        /* Every 251st byte says where in the stream it is. */
        for (size_t i = (251 - *position % 251) % 251; action == SEND && i < length; i += 251)
            bytes[i] = (uint8_t)((*position + i) / 251);
        ssize_t moved = (action == SEND ? pipe->ops->send : pipe->ops->receive)(pipe, parts, 2);
        CHECK(moved <= (ssize_t)length && (moved >= 0 || (moved == -EPROTO && !is_honest)));
        for (ssize_t i = (251 - *position % 251) % 251; is_honest && i < moved; i += 251)
            CHECK(bytes[i] == (uint8_t)((*position + (uint64_t)i) / 251));
        *position += (uint64_t)MESH_MAX(moved, 0);
        free(bytes);
    }
    for (int end = 0; end < 2; end++)
        pipes[end]->ops->close(pipes[end]);
    free(duplex);
    return 0;
}
