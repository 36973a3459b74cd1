/* The bounce buffer is registered memory that small transfers of unregistered tensors pass through,
 * since copying them costs less than registering them. Only a link's first lane, which serves the
 * express queue, uses it. */
#pragma once

#include "transports/rdma/link.h"

enum { MESH_RDMA_BOUNCE_BYTES = 32 * MESH_KIB, MESH_RDMA_BOUNCE_SLOTS = 8 };

struct mesh_rdma_bounce {
    struct mesh_region *region;
    char bytes[MESH_RDMA_BOUNCE_SLOTS * MESH_RDMA_BOUNCE_BYTES];
};

static inline bool mesh_rdma_uses_bounce(const struct mesh_plan *plan)
{
    return plan->bytes <= MESH_RDMA_BOUNCE_BYTES && plan->has_temporary_region && !plan->gpus;
}

static inline uint64_t mesh_rdma_bounce_offset(unsigned serial)
{
    return serial % MESH_RDMA_BOUNCE_SLOTS * MESH_RDMA_BOUNCE_BYTES;
}

/* Does nothing if the buffer is open already. Any thread that has acquired the link may call
 * this. */
bool mesh_rdma_bounce_open(struct mesh_rdma_link *link, struct mesh_error *error);
void mesh_rdma_bounce_close(struct mesh_rdma_link *link);

/* Packs a write's pieces at `offset`, or unpacks a read's from there. */
void mesh_rdma_bounce_copy(struct mesh_rdma_bounce *bounce, uint64_t offset,
                           const struct mesh_slice *slice);
