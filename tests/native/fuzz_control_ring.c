/* Sends control frames through a ring while its counters are overwritten, as a peer could do. */
#include <errno.h>
#include <sys/socket.h>

#include "harness.h"

struct step {
    uint8_t action;
    uint16_t length;
    uint32_t value;
};

enum { SEND, RECEIVE, FORGE_WRITTEN, FORGE_READ, ACTIONS, MOST_FRAMES = 100 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static char body[5 << 16];
    struct mesh_control_ring *rings = aligned_alloc(MESH_CACHE_LINE, 2 * sizeof *rings);
    memset(rings, 0, 2 * sizeof *rings);
    struct mesh_control ends[2] = {0};
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    for (int i = 0; i < 2; i++) {
        mesh_control_init(&ends[i], sockets[i]);
        mesh_control_use_rings(&ends[i], &rings[!i], &rings[i]);
    }
    uint32_t lengths[MOST_FRAMES];
    int sent = 0, received = 0;
    bool is_honest = true;
    for (struct step step; size >= sizeof step; data += sizeof step, size -= sizeof step) {
        memcpy(&step, data, sizeof step);
        int action = step.action % ACTIONS;
        if (action >= FORGE_WRITTEN) {
            atomic_store(action == FORGE_WRITTEN ? &rings->written : &rings->read,
                         (uint64_t)(int32_t)step.value);
            is_honest = false;
        } else if (action == SEND && sent < MOST_FRAMES) {
            lengths[sent] = 5u * step.length;
            mesh_control_send(ends, MESH_FRAME_AM, memset(body, sent, lengths[sent]),
                              lengths[sent]);
            sent++;
        } else if (action == RECEIVE) {
            struct mesh_frame frame;
            int code = EAGAIN;
            for (int tries = 0; tries < 3 && code == EAGAIN; tries++) {
                CHECK(!mesh_control_flush(ends) || !is_honest);
                code = mesh_control_receive(&ends[1], &frame);
            }
            CHECK(!is_honest || code == (received < sent ? 0 : EAGAIN));
            if (is_honest && !code)
                CHECK(frame.length == lengths[received] &&
                      is_filled(frame.body, frame.length, received));
            received += !code;
        }
    }
    for (int i = 0; i < 2; i++)
        mesh_control_close(&ends[i]);
    free(rings);
    return 0;
}
