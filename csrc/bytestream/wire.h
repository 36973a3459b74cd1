/* The protocol by which a target serves reads and writes over a byte pipe. It is little-endian.
 *
 * - A request is a mesh_wire_request, its stride runs (evenly spaced pieces), and for a write their
 * bytes.
 * - A reply is a mesh_wire_reply, and for a read that succeeded its bytes.
 *
 * The part of a frame before those bytes is its head. Replies come in the order of the requests.
 * The reply to a write means that its bytes have landed. */
#pragma once

#include "base/cpu_quirks.h"

/* The limits of one request, over all its stride runs. */
enum { MESH_WIRE_MAX_PIECES = 1024, MESH_WIRE_MAX_BYTES = 2 * MESH_MIB };

/* Returns the length on the wire of a head that `bytes` follow. Zeros pad the head of a long frame,
 * and base/cpu_quirks.h says why. */
static inline size_t mesh_wire_padded(size_t head, uint64_t bytes)
{
    if (bytes < MESH_WIRE_PAD_FROM)
        return head;
    return (head + MESH_WIRE_PAD_TO - 1) / MESH_WIRE_PAD_TO * MESH_WIRE_PAD_TO;
}

struct mesh_wire_request {
    uint32_t op; /* enum mesh_op */
    uint32_t stride_runs;
    uint64_t expires; /* A time on the target's clock. No byte of a write lands from then on. */
};

/* `count` pieces of `length` bytes, each `stride` bytes after the start of the last. */
struct __attribute__((packed)) mesh_wire_stride_run {
    uint64_t region, offset;
    int32_t stride;
    uint32_t length;
    uint16_t count;
};

enum mesh_wire_status {
    MESH_WIRE_OK,
    MESH_WIRE_NO_REGION,
    MESH_WIRE_OUT_OF_BOUNDS,
    MESH_WIRE_DENIED,
    MESH_WIRE_EXPIRED,
};

struct mesh_wire_reply {
    uint32_t status;
    uint32_t piece; /* the index of the first piece of the stride run that was refused */
};
