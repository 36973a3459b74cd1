#include "transports/rdma/bounce.h"

#include <stdlib.h>

#include "base/cpu_quirks.h"
#include "transports/rdma/memory.h"

static void discard(struct mesh_rdma_bounce *bounce)
{
    if (bounce)
        mesh_region_release(bounce->region);
    free(bounce);
}

bool mesh_rdma_bounce_open(struct mesh_rdma_link *link, struct mesh_error *error)
{
    if (atomic_load(&link->bounce))
        return true;
    struct mesh_rdma_bounce *bounce = mesh_alloc_zeroed(sizeof *bounce), *none = NULL;
    bounce->region = mesh_region_new_temporary(bounce->bytes, sizeof bounce->bytes, true, 0);
    bool is_registered = mesh_rdma_register(&link->link, bounce->region, error);
    if (!is_registered || !atomic_compare_exchange_strong(&link->bounce, &none, bounce))
        discard(bounce);
    return is_registered;
}

void mesh_rdma_bounce_close(struct mesh_rdma_link *link)
{
    discard(atomic_exchange(&link->bounce, NULL));
}

void mesh_rdma_bounce_copy(struct mesh_rdma_bounce *bounce, uint64_t offset,
                           const struct mesh_slice *slice)
{
    struct mesh_piece piece;
    for (struct mesh_iter iter = mesh_slice_iter(slice); mesh_iter_next(&iter, &piece);) {
        if (slice->op == MESH_WRITE)
            mesh_copy(bounce->bytes + offset, mesh_piece_local(&piece), piece.length);
        else
            mesh_copy(mesh_piece_local(&piece), bounce->bytes + offset, piece.length);
        offset += piece.length;
    }
}
