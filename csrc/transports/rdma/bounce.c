#include "transports/rdma/bounce.h"

#include <stdlib.h>

#include "base/copy.h"
#include "transports/rdma/memory.h"

static void discard(struct mr_rdma_bounce *bounce)
{
    if (bounce)
        mr_region_leave(bounce->region);
    free(bounce);
}

bool mr_rdma_bounce_open(struct mr_rdma_link *link, struct mr_error *error)
{
    if (atomic_load(&link->bounce))
        return true;
    struct mr_rdma_bounce *bounce = mr_alloc_zeroed(sizeof *bounce), *none = NULL;
    bounce->region = mr_region_enter_passing(bounce->bytes, sizeof bounce->bytes, true, 0);
    bool is_pinned = mr_rdma_pin(&link->link, bounce->region, error);
    if (!is_pinned || !atomic_compare_exchange_strong(&link->bounce, &none, bounce))
        discard(bounce);
    return is_pinned;
}

void mr_rdma_bounce_close(struct mr_rdma_link *link)
{
    discard(atomic_exchange(&link->bounce, NULL));
}

void mr_rdma_bounce_copy(struct mr_rdma_bounce *bounce, uint64_t offset,
                         const struct mr_slice *slice)
{
    struct mr_piece piece;
    for (struct mr_walk walk = mr_slice_walk(slice); mr_walk_next(&walk, &piece);) {
        if (slice->transfer->plan.op == MR_WRITE)
            mr_copy(bounce->bytes + offset, mr_piece_local(&piece), piece.length);
        else
            mr_copy(mr_piece_local(&piece), bounce->bytes + offset, piece.length);
        offset += piece.length;
    }
}
