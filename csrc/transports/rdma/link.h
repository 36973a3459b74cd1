/* The state of an rdma link, which the other files in this folder share. */
#pragma once

#include "link/link.h"
#include "transports/rdma/device.h"

enum { MESH_RDMA_MAX_RAILS = 16 };

struct mesh_rdma_link {
    struct mesh_link link;
    unsigned rail_count;
    /* Whether the link has the pipes, for memory that a NIC cannot reach. */
    bool can_stage;
    struct mesh_rdma_rail {
        struct mesh_rdma_device *device;
        uint64_t remote_chunk_bytes;
        char label[160]; /* names both NICs, for errors */
    } rails[MESH_RDMA_MAX_RAILS];
    _Atomic(struct mesh_rdma_bounce *) bounce; /* made on first need */
    uint32_t numa_nodes;                       /* a bit for each node that has a rail */
};
