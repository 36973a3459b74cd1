/* A memory handle: the registration of one region with one NIC. */
#pragma once

#include "memory/region.h"
#include "transports/rdma/device.h"

/* How a NIC gets at memory, best first. */
enum mesh_rdma_access_path {
    MESH_RDMA_HOST,
    MESH_RDMA_DMA_BUF,
    MESH_RDMA_PEER_MEMORY,
    MESH_RDMA_STAGED
};

/* A region on one device, split into chunks where it exceeds max_mr_size. */
struct mesh_rdma_memh {
    struct mesh_memh memh; /* its owner is the device */
    struct mesh_rdma_device *device;
    int numa_node;                          /* of the region's first page, or -1 */
    enum mesh_rdma_access_path access_path; /* a staged pin has no chunks */
    unsigned closeness;                     /* of the NIC to the region's GPU */
    uint64_t chunk_bytes;
    size_t chunk_count;
    struct ibv_mr *chunks[];
};

/* Deregisters the chunks, and leaves the handle with none. */
void mesh_rdma_drop_chunks(struct mesh_rdma_memh *memh);
