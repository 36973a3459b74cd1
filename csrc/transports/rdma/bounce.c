#include "transports/rdma/bounce.h"

#include <stdlib.h>

#include "base/copy.h"
#include "transports/rdma/memory.h"

static void discard(struct mesh_rdma_bounce *bounce)
{
    if (bounce)
        mesh_region_leave(bounce->region);
    free(bounce);
}

bool mesh_rdma_bounce_open(struct mesh_rdma_link *link, struct mesh_error *error)
{
    if (atomic_load(&link->bounce))
        return true;
    struct mesh_rdma_bounce *bounce = mesh_alloc_zeroed(sizeof *bounce), *none = NULL;
    bounce->region = mesh_region_enter_passing(bounce->bytes, sizeof bounce->bytes, true, 0);
    bool is_pinned = mesh_rdma_pin(&link->link, bounce->region, error);
    if (!is_pinned || !atomic_compare_exchange_strong(&link->bounce, &none, bounce))
        discard(bounce);
    return is_pinned;
}

void mesh_rdma_bounce_close(struct mesh_rdma_link *link)
{
    discard(atomic_exchange(&link->bounce, NULL));
}

void mesh_rdma_bounce_copy(struct mesh_rdma_bounce *bounce, uint64_t offset,
                           const struct mesh_slice *slice)
{
    struct mesh_piece piece;
    for (struct mesh_walk walk = mesh_slice_walk(slice); mesh_walk_next(&walk, &piece);) {
        if (slice->transfer->plan.op == MESH_WRITE)
            mesh_copy(bounce->bytes + offset, mesh_piece_local(&piece), piece.length);
        else
            mesh_copy(mesh_piece_local(&piece), bounce->bytes + offset, piece.length);
        offset += piece.length;
    }
}
