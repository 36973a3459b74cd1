/* GPUDirect: registering device memory with a NIC, and making what the NIC wrote visible. */
#pragma once

#include "transports/rdma/memh.h"

/* Fills the pin's chunks by dma-buf, else by peer memory, else not at all, and sets its reach. */
void mesh_rdma_gpu_register(struct mesh_rdma_memh *memh, const struct mesh_region *region,
                            unsigned access);

/* After a read: its completion can overtake its bytes on their way over PCIe. */
bool mesh_rdma_gpu_flush(uint32_t gpus, struct mesh_error *error);
