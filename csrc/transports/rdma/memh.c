#include "transports/rdma/memh.h"

#include <stdio.h>
#include <string.h>

void mesh_rdma_drop_chunks(struct mesh_rdma_memh *memh)
{
    for (size_t i = 0; i < memh->chunk_count; i++) {
        /* This fails only with memory windows bound, which we never make, or a dead device. */
        int code = ibv_dereg_mr(memh->chunks[i]);
        if (code)
            fprintf(stderr, "meshrdma: ibv_dereg_mr on %s failed: %s\n",
                    mesh_rdma_device_name(memh->device), strerror(code));
    }
    memh->chunk_count = 0;
}
