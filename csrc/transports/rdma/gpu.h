/* GPUDirect: registering device memory with a NIC, and making what the NIC wrote visible. */
#pragma once

#include "transports/rdma/memh.h"

/* Registers the chunks by dma-buf, or else by peer memory, or else not at all. Sets `access_path`
 * to say which. */
void mesh_rdma_gpu_register(struct mesh_rdma_memh *memh, const struct mesh_region *region,
                            unsigned access);

/* Call this after a read, whose completion can overtake its bytes on their way over PCIe. */
bool mesh_rdma_gpu_flush(uint32_t gpus, struct mesh_error *error);
