/* Registering regions with NICs, and the keys by which a peer reaches them. */
#pragma once

#include "transports/rdma/rdma.h"

/* How a NIC gets at memory, best first. */
enum mesh_rdma_reach { MESH_RDMA_HOST, MESH_RDMA_DMA_BUF, MESH_RDMA_PEER_MEMORY, MESH_RDMA_STAGED };

/* A region on one device, split into chunks where it exceeds max_mr_size. */
struct mesh_rdma_pin {
    struct mesh_pin pin; /* its owner is the device */
    struct mesh_rdma_device *device;
    int numa_node;              /* of the region's first page, or -1 */
    enum mesh_rdma_reach reach; /* a staged pin has no chunks */
    unsigned closeness;         /* of the NIC to the region's GPU */
    uint64_t chunk_bytes;
    size_t chunk_count;
    struct ibv_mr *chunks[];
};

/* A peer's region, as reached over each rail. */
struct mesh_rdma_binding {
    struct mesh_binding binding;
    uint64_t address;
    enum mesh_rdma_reach reach;
    struct {
        uint64_t chunk_bytes;
        const uint32_t *rkeys;
    } rails[MESH_RDMA_MAX_RAILS];
    uint32_t keys[];
};

/* The memory operations of `struct mesh_transport`. */
bool mesh_rdma_pin(struct mesh_link *link, struct mesh_region *region, struct mesh_error *error);
bool mesh_rdma_prepare(struct mesh_link *link, const struct mesh_plan *plan,
                       struct mesh_error *error);
bool mesh_rdma_is_ready(struct mesh_link *link, const struct mesh_plan *plan);
void *mesh_rdma_grant(struct mesh_link *link, struct mesh_region *region, size_t *length);
struct mesh_binding *mesh_rdma_bind(struct mesh_link *link, const struct mesh_remote *remote,
                                    const void *grant, size_t length, struct mesh_error *error);

uint64_t mesh_rdma_chunk_bytes(const struct mesh_rdma_device *device);

void mesh_rdma_drop_chunks(struct mesh_rdma_pin *pin);
/* For a pinned region: the worst over the link's rails. */
enum mesh_rdma_reach mesh_rdma_reach_of(const struct mesh_rdma_link *link,
                                        struct mesh_region *region);
