#include "transports/shm/ring.h"

#include <errno.h>
#include <stdlib.h>

#include "base/cpu_quirks.h"
#include "base/socket.h"

/* Progress is published every STRIDE bytes, so that the two ends copy at the same time. */
enum { STRIDE = 16 * MESH_KIB, READ_AHEAD = 64 };
enum { NON_TEMPORAL_PARTS = 160 }; /* the most parts in a stride for which such stores pay */

struct ring_pipe {
    struct mesh_pipe pipe;
    struct mesh_ring *out, *in;
    /* These are private copies, since the other process can write anything to the shared ones. */
    uint64_t produced, consumed;
    uint64_t consumed_by_other; /* the value last seen, which only grows */
    _Atomic uint32_t *wants_doorbell, *other_wants_doorbell;
};

static inline void publish(struct ring_pipe *self, _Atomic uint64_t *shared, uint64_t position,
                           struct mesh_non_temporal *writer)
{
    if (writer)
        mesh_non_temporal_flush(writer);
    atomic_store(shared, position);
    /* This pairs with `arm`: either the other end sees our progress, or we see its request. */
    if (atomic_load(self->other_wants_doorbell) && atomic_exchange(self->other_wants_doorbell, 0))
        /* This fails only if the other end has gone, or has been rung already. */
        mesh_socket_send(self->pipe.fd, &(struct iovec){"", 1}, 1, 0);
}

enum way { OUT_OF_RING, INTO_RING, INTO_RING_NON_TEMPORAL };

/* Copies up to `limit` bytes between `parts` and the ring, and moves `*position` and `*shared`. */
static inline __attribute__((always_inline)) ssize_t
copy(struct ring_pipe *self, struct mesh_ring *ring, uint64_t *position, _Atomic uint64_t *shared,
     uint64_t limit, const struct iovec *parts, unsigned count, enum way way)
{
    const uint64_t start = *position, end = start + limit;
    uint64_t at = start;
    struct mesh_non_temporal writer = {0};
    for (unsigned i = 0; i < count && at < end; i++) {
        char *memory = parts[i].iov_base;
        if (way != OUT_OF_RING && i + MESH_PREFETCH_AHEAD < count)
            mesh_prefetch(parts[i + MESH_PREFETCH_AHEAD].iov_base,
                          parts[i + MESH_PREFETCH_AHEAD].iov_len);
        for (size_t left = MESH_MIN(parts[i].iov_len, end - at); left;) {
            size_t index = at % MESH_RING_BYTES, length = MESH_MIN(left, STRIDE - index % STRIDE);
            if (way == OUT_OF_RING)
                mesh_copy(memory, ring->bytes + index, length);
            else if (way == INTO_RING)
                mesh_copy(ring->bytes + index, memory, length);
            else
                mesh_non_temporal_write(&writer, ring->bytes + index, memory, length);
            memory += length;
            left -= length;
            at += length;
            if (at % STRIDE == 0)
                publish(self, shared, at, way == INTO_RING_NON_TEMPORAL ? &writer : NULL);
        }
    }
    if (at != start && at % STRIDE)
        publish(self, shared, at, way == INTO_RING_NON_TEMPORAL ? &writer : NULL);
    *position = at;
    return (ssize_t)(at - start);
}

/* Non-temporal stores would only delay a short message, and tiny pieces seldom fill a cache
 * line. */
static bool suits_non_temporal(const struct iovec *parts, unsigned count)
{
    size_t bytes = 0;
    for (unsigned i = 0; i < MESH_MIN(count, NON_TEMPORAL_PARTS) && bytes < STRIDE; i++)
        bytes += parts[i].iov_len;
    return bytes >= STRIDE;
}

static ssize_t send_parts(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    struct ring_pipe *self = (struct ring_pipe *)pipe;
    struct mesh_ring *ring = self->out;
    if (self->produced - self->consumed_by_other >= MESH_RING_BYTES / 2)
        self->consumed_by_other = atomic_load(&ring->consumed);
    uint64_t held = self->produced - self->consumed_by_other;
    if (held > MESH_RING_BYTES)
        return -EPROTO;
    uint64_t room = MESH_RING_BYTES - held;
    if (mesh_cpu_quirks.has_split_cache && suits_non_temporal(parts, count))
        return copy(self, ring, &self->produced, &ring->produced, room, parts, count,
                    INTO_RING_NON_TEMPORAL);
    return copy(self, ring, &self->produced, &ring->produced, room, parts, count, INTO_RING);
}

static ssize_t receive_parts(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    struct ring_pipe *self = (struct ring_pipe *)pipe;
    struct mesh_ring *ring = self->in;
    uint64_t held = atomic_load(&ring->produced) - self->consumed;
    if (held > MESH_RING_BYTES)
        return -EPROTO;
    return copy(self, ring, &self->consumed, &ring->consumed, held, parts, count, OUT_OF_RING);
}

static void arm(struct mesh_pipe *pipe)
{
    _Atomic uint32_t *wants_doorbell = ((struct ring_pipe *)pipe)->wants_doorbell;
    char rings[16];
    /* Taking the old rings off keeps the socket from filling up. */
    if (!atomic_load(wants_doorbell))
        mesh_socket_receive(pipe->fd, &(struct iovec){rings, sizeof rings}, 1);
    atomic_store(wants_doorbell, 1);
}

static void close_pipe(struct mesh_pipe *pipe)
{
    free(pipe);
}

struct mesh_pipe *mesh_ring_pipe(struct mesh_duplex *duplex, enum mesh_ring_end end, int doorbell)
{
    static const struct mesh_pipe_ops ops = {send_parts, receive_parts, arm, close_pipe};
    struct ring_pipe *self = mesh_alloc_zeroed(sizeof *self);
    self->pipe = (struct mesh_pipe){.ops = &ops, .fd = doorbell, .read_ahead = READ_AHEAD};
    self->out = &duplex->from[end];
    self->in = &duplex->from[!end];
    self->wants_doorbell = &duplex->ends[end].wants_doorbell;
    self->other_wants_doorbell = &duplex->ends[!end].wants_doorbell;
    return &self->pipe;
}
