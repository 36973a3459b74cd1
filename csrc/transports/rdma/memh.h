/* A memory handle: the registration of one region with one NIC. */
#pragma once

#include "memory/region.h"
#include "transports/rdma/device.h"

/* How a NIC accesses a region, best first. It cannot access a staged one, which takes pipe.h. */
enum mesh_rdma_access_path {
    MESH_RDMA_HOST,
    MESH_RDMA_DMA_BUF,
    MESH_RDMA_PEER_MEMORY,
    MESH_RDMA_STAGED
};

/* A region's MRs on one device. There are several chunks if the region exceeds max_mr_size. */
struct mesh_rdma_memh {
    struct mesh_memh memh; /* Its `owner` is the device. */
    struct mesh_rdma_device *device;
    int numa_node;                          /* the node of the region's first page, or -1 */
    enum mesh_rdma_access_path access_path; /* A staged handle has no chunks. */
    char *why_staged;                       /* from malloc; the reason and its remedy, or null */
    uint64_t memlock_cost;                  /* what memlock.h has charged for it */
    uint64_t chunk_bytes;
    size_t chunk_count;
    struct ibv_mr *chunks[];
};

/* Deregisters the chunks, and leaves the handle with none. */
void mesh_rdma_drop_chunks(struct mesh_rdma_memh *memh);

/* Returns null if the region is not registered with the device. */
static inline struct mesh_rdma_memh *mesh_rdma_memh_of(struct mesh_region *region,
                                                       const struct mesh_rdma_device *device)
{
    return (struct mesh_rdma_memh *)mesh_region_memh(region, device);
}
