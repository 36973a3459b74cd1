#include "transports/rdma/affinity.h"

static uint32_t nearest(uint32_t rails, const struct mesh_rdma_closeness *closeness)
{
    uint32_t tied = 0;
    uint8_t best = 0;
    MESH_RDMA_EACH_RAIL (rail, rails) {
        if (closeness->of_rail[rail] > best)
            tied = 0;
        best = MESH_MAX(best, closeness->of_rail[rail]);
        tied |= (uint32_t)(closeness->of_rail[rail] == best) << rail;
    }
    return tied;
}

uint32_t mesh_rdma_offer_rails(uint32_t usable, uint32_t for_writes,
                               const struct mesh_rdma_closeness *owner)
{
    uint32_t rails = nearest(usable, owner);
    return rails & for_writes ? rails : rails | nearest(usable & for_writes, owner);
}

uint32_t mesh_rdma_choose_rails(uint32_t usable, uint32_t cross,
                                const struct mesh_rdma_closeness *source,
                                const struct mesh_rdma_closeness *destination)
{
    uint32_t rails = nearest(nearest(usable, source), destination);
    return rails & ~cross ? rails & ~cross : rails;
}
