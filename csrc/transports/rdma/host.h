/* Registers host memory with a NIC.
 *
 * A NIC goes on using the pages that it has pinned, even if the process is given others in their
 * place. So it pins only memory that mlock can keep in place. It reaches other memory by on-demand
 * paging, which follows the process's page tables, or else the CPU stages it. */
#pragma once

#include "transports/rdma/memh.h"

/* Registers the chunks, or else none. Sets `access_path` to say which, and `why_staged`. The caller
 * must hold `memh_lock`. */
void mesh_rdma_host_register(struct mesh_rdma_memh *memh, struct mesh_region *region,
                             unsigned access);

/* Deregisters the chunks, and gives back their locked memory. */
void mesh_rdma_host_deregister(struct mesh_rdma_memh *memh);
