/* One direction of a control stream between two processes on one host, in shared memory. It has
 * one writer and one reader at a time. Neither ever blocks: each asks to be woken, and the other
 * end then sends a byte on the control socket. */
#pragma once

#include <errno.h>
#include <string.h>
#include <sys/types.h>

#include "base/system.h"

enum { MESH_CONTROL_RING_BYTES = 256 * MESH_KIB };

/* Zeroed memory is an empty ring whose reader is asleep. */
struct mesh_control_ring {
    _Alignas(MESH_CACHE_LINE) _Atomic uint64_t written;
    _Alignas(MESH_CACHE_LINE) _Atomic uint64_t read;
    _Alignas(MESH_CACHE_LINE) _Atomic uint32_t reader_is_awake, writer_wants_room;
    _Alignas(MESH_CACHE_LINE) char bytes[MESH_CONTROL_RING_BYTES];
};

/* One end's view. It keeps its own position, since the other process can write anything to the
 * shared ones. */
struct mesh_control_ring_end {
    struct mesh_control_ring *ring;
    uint64_t position;
    uint64_t read_by_other; /* for a writer: the value last seen, which only grows */
};

/* These two return the bytes moved, which may be 0, or -EPROTO. */
static inline ssize_t mesh_control_ring_write(struct mesh_control_ring_end *end, const char *bytes,
                                              size_t length)
{
    struct mesh_control_ring *ring = end->ring;
    if (end->position + length - end->read_by_other > MESH_CONTROL_RING_BYTES)
        end->read_by_other = atomic_load(&ring->read);
    uint64_t held = end->position - end->read_by_other;
    if (held > MESH_CONTROL_RING_BYTES)
        return -EPROTO;
    size_t at = end->position % MESH_CONTROL_RING_BYTES;
    length =
        MESH_MIN(length, MESH_MIN(MESH_CONTROL_RING_BYTES - held, MESH_CONTROL_RING_BYTES - at));
    memcpy(ring->bytes + at, bytes, length);
    atomic_store(&ring->written, end->position += length);
    return (ssize_t)length;
}

static inline ssize_t mesh_control_ring_read(struct mesh_control_ring_end *end, char *bytes,
                                             size_t length)
{
    struct mesh_control_ring *ring = end->ring;
    uint64_t held = atomic_load(&ring->written) - end->position;
    if (!held || held > MESH_CONTROL_RING_BYTES)
        return held ? -EPROTO : 0;
    size_t at = end->position % MESH_CONTROL_RING_BYTES;
    length = MESH_MIN(length, MESH_MIN(held, MESH_CONTROL_RING_BYTES - at));
    memcpy(bytes, ring->bytes + at, length);
    atomic_store(&ring->read, end->position += length);
    return (ssize_t)length;
}
