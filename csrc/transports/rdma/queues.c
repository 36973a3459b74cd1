#include "transports/rdma/queues.h"

static void open_set(struct mesh_rdma_link *link, unsigned set, uint32_t rails)
{
    link->rail_sets[set] = rails;
    for (unsigned i = 0; i < link->link.lane_count; i++) {
        struct mesh_lane *lane = link->link.lanes[i];
        if (lane->queues >> MESH_RDMA_FIRST_RAIL_QUEUE & rails)
            lane->queues |= 1u << (MESH_RDMA_FIRST_SET_QUEUE + set);
    }
}

int mesh_rdma_queue_of(struct mesh_rdma_link *link, uint32_t rails)
{
    if (rails == (mesh_rdma_all_rails(link) & ~link->cross_rails))
        return MESH_RDMA_QUEUE_ALL;
    bool are_several = rails & (rails - 1);
    for (unsigned set = 0; are_several && set < MESH_RDMA_RAIL_SETS; set++) {
        if (!link->rail_sets[set])
            open_set(link, set, rails);
        if (link->rail_sets[set] == rails)
            return MESH_RDMA_FIRST_SET_QUEUE + (int)set;
    }
    /* Once the sets have run out, one of the rails does the work. */
    return MESH_RDMA_FIRST_RAIL_QUEUE + __builtin_ctz(rails);
}
