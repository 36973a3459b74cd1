/* Chooses rails for GPU memory. Traffic between a GPU and a distant NIC crosses the CPU's root
 * complex, at a fraction of the speed. These functions are pure, and a set of rails is a mask. */
#pragma once

#include "transports/rdma/link.h"

/* Returns the rails that an owner registers a region on, out of the `usable` ones: those nearest to
 * its GPU. If none of them is among `for_writes`, the nearest of those are added. */
uint32_t mesh_rdma_offer_rails(uint32_t usable, uint32_t for_writes,
                               const struct mesh_rdma_closeness *owner);

/* Returns the rails that a transfer is striped over, out of the `usable` ones. The source counts
 * first, since a NIC's reads over PCIe suffer more from distance than its writes do. A rail in
 * `cross` shares a NIC with another, so it is chosen only if it is better than all the others. */
uint32_t mesh_rdma_choose_rails(uint32_t usable, uint32_t cross,
                                const struct mesh_rdma_closeness *source,
                                const struct mesh_rdma_closeness *destination);
