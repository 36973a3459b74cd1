/* Registers host memory with a NIC. */
#pragma once

#include "transports/rdma/memh.h"

/* Registers the chunks, or else none. Sets `access_path` to say which, and `why_staged`. The caller
 * must hold `memh_lock`. */
void mesh_rdma_host_register(struct mesh_rdma_memh *memh, struct mesh_region *region,
                             unsigned access);

/* Deregisters the chunks, and gives back their locked memory. */
void mesh_rdma_host_deregister(struct mesh_rdma_memh *memh);
