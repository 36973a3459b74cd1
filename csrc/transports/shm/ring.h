/* A byte pipe made of two rings in shared memory, each with one producer and one consumer. */
#pragma once

#include "bytestream/pipe.h"

enum { MESH_RING_BYTES = 256 * MESH_KIB };

struct mesh_ring {
    _Alignas(MESH_CACHE_LINE) _Atomic uint64_t produced;
    _Alignas(MESH_CACHE_LINE) _Atomic uint64_t consumed;
    _Alignas(MESH_CACHE_LINE) char bytes[MESH_RING_BYTES];
};

enum mesh_ring_end { MESH_RING_CLIENT, MESH_RING_SERVER };

/* The two rings, which both processes map. Zeroed memory is an empty pair. */
struct mesh_duplex {
    struct {
        _Alignas(MESH_CACHE_LINE) _Atomic uint32_t wants_doorbell;
    } ends[2];
    struct mesh_ring from[2];
};

/* The doorbell is this end of a socket pair, on which each end wakes the other with a byte. It and
 * `duplex` must outlive the pipe. */
struct mesh_pipe *mesh_ring_pipe(struct mesh_duplex *duplex, enum mesh_ring_end end, int doorbell);
