/* The protocol by which a target serves reads and writes over a byte pipe. Little-endian.
 *
 *   request:  header, `rows` descriptors, and for a write their bytes
 *   reply:    status, and for a read that succeeded its bytes
 *
 * Zeros pad a head that many bytes follow; see `mesh_wire_padded`.
 * Replies come in the order of the requests. The reply to a write means that it has landed. */
#pragma once

#include "base/cpu_quirks.h"

/* Of one request, over all its rows. */
enum { MESH_WIRE_MAX_PIECES = 1024, MESH_WIRE_MAX_BYTES = 2 * MESH_MIB };

/* The length on the wire of a head that `bytes` follow. A drained socket starts a page anew, and
 * large tensors start near a page's start too. A bare head would put the two at a distance that the
 * kernel copies slowly (see base/cpu_quirks.h). */
static inline size_t mesh_wire_padded(size_t head, uint64_t bytes)
{
    if (bytes < MESH_WIRE_PAD_FROM)
        return head;
    return (head + MESH_WIRE_PAD_TO - 1) / MESH_WIRE_PAD_TO * MESH_WIRE_PAD_TO;
}

struct mesh_wire_request {
    uint32_t op; /* enum mesh_op */
    uint32_t stride_runs;
    uint64_t expires; /* by the target's clock; no byte of a write lands from then on */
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
    uint32_t piece; /* the first one of the row that was refused */
};
