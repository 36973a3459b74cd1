/* GPUDirect: registering device memory with a NIC, and making what the NIC wrote visible. */
#pragma once

#include "transports/rdma/link.h"
#include "transports/rdma/memh.h"

/* One region as a dma-buf, which the first NIC that needs it exports, and the others share. Start
 * with zeroes, and end with mesh_rdma_export_close. The MRs keep the buffer alive after that. */
struct mesh_rdma_export {
    bool is_tried, is_open;
    int fd;
    struct mesh_error failure;
};

void mesh_rdma_export_close(struct mesh_rdma_export *export);

/* Registers the chunks by dma-buf, or else by peer memory, or else not at all. Sets `access_path`
 * to say which, and `why_staged`. */
void mesh_rdma_gpu_register(const struct mesh_rdma_link *link, struct mesh_rdma_memh *memh,
                            const struct mesh_region *region, unsigned access,
                            struct mesh_rdma_export *export);

/* Returns how close the link's NICs are to a GPU, and keeps that in `closeness_of_gpu`. It returns
 * null if the driver fails. */
const struct mesh_rdma_closeness *mesh_rdma_gpu_closeness(struct mesh_rdma_link *link, unsigned gpu,
                                                          struct mesh_error *error);

/* Call this after a read, whose completion can overtake its bytes on their way over PCIe. */
bool mesh_rdma_gpu_flush(uint32_t gpus, struct mesh_error *error);
