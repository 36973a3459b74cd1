/* The state of an rdma link, which the other files in this folder share. */
#pragma once

#include "cuda/driver.h"
#include "link/link.h"
#include "transports/rdma/device.h"

enum { MESH_RDMA_MAX_RAILS = 16, MESH_RDMA_RAIL_SETS = 11 };

/* A set of rails is a mask, with a bit for each. */
#define MESH_RDMA_EACH_RAIL(rail, rails)                                                           \
    for (uint32_t left_ = (rails), rail; left_ && (rail = (uint32_t)__builtin_ctz(left_), true);   \
         left_ &= left_ - 1)

/* How close one end's NIC of each rail is to one of that end's GPUs. A greater number is nearer. */
struct mesh_rdma_closeness {
    uint8_t of_rail[MESH_RDMA_MAX_RAILS];
};

struct mesh_rdma_link {
    struct mesh_link link;
    unsigned rail_count;
    /* Whether the link has the pipes, for memory that a NIC cannot reach. */
    bool can_stage;
    struct mesh_rdma_rail {
        struct mesh_rdma_device *device;
        uint64_t remote_chunk_bytes;
        int numa_node; /* the NIC's, or -1 */
        char remote_name[IBV_SYSFS_NAME_MAX];
        char label[160]; /* names both NICs, for errors */
    } rails[MESH_RDMA_MAX_RAILS];
    _Atomic(struct mesh_rdma_bounce *) bounce; /* made on first need */
    /* A cross rail joins the NICs that are nearest to two GPUs. It shares a NIC with an earlier
     * rail, and carries only GPU memory. */
    uint32_t cross_rails;
    uint32_t rail_sets[MESH_RDMA_RAIL_SETS]; /* See queues.h. The peer's lock guards them. */

    bool is_gpudirect_off;
    uint32_t rails_near_peer_gpus;
    unsigned gpu_count;
    struct mesh_rdma_gpu {
        char bus_id[16];
        struct mesh_rdma_closeness closeness;
    } gpus[MESH_MAX_GPUS]; /* this host's, whether or not the process can use them */
    /* Indexed as in cuda/driver.h. An entry is null until the link first meets that GPU. */
    _Atomic(const struct mesh_rdma_closeness *) closeness_of_gpu[MESH_MAX_GPUS];
};

static inline uint32_t mesh_rdma_all_rails(const struct mesh_rdma_link *link)
{
    return (1u << link->rail_count) - 1;
}
