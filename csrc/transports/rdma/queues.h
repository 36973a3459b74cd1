/* The peer's queues that an rdma link uses. A lane serves lower numbers first, so transfers that
 * have few rails to choose from come before those that have all. */
#pragma once

#include "link/peer.h"
#include "transports/rdma/link.h"

enum {
    MESH_RDMA_QUEUE_STAGED_EXPRESS = MESH_QUEUE_CUSTOM,
    MESH_RDMA_QUEUE_STAGED_BULK,
    MESH_RDMA_FIRST_RAIL_QUEUE,
    MESH_RDMA_FIRST_SET_QUEUE = MESH_RDMA_FIRST_RAIL_QUEUE + MESH_RDMA_MAX_RAILS,
    /* Every rail but the cross rails serves this one. */
    MESH_RDMA_QUEUE_ALL = MESH_RDMA_FIRST_SET_QUEUE + MESH_RDMA_RAIL_SETS,
};

_Static_assert((int)MESH_RDMA_QUEUE_ALL < MESH_QUEUE_COUNT, "the queues must fit");

/* Returns a queue that those rails serve, and no others. Needs the peer's lock. */
int mesh_rdma_queue_of(struct mesh_rdma_link *link, uint32_t rails);
