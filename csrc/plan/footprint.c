#include "plan/footprint.h"

#include <stdlib.h>

enum {
    PAGE_BITS = 24, /* A page's key is its region's id followed by this many bits of its number. */
    /* With this many pieces for each page that they span, taking all those pages costs less than
     * visiting the pieces. */
    DENSE_PIECES = 16,
};

static void add_range(struct mesh_footprint *self, const struct mesh_pair *pair, uint64_t offset,
                      uint64_t length)
{
    bool is_local = self->side == MESH_LOCAL;
    uint64_t id = is_local ? pair->local->id : pair->remote->id;
    uint64_t limit = is_local ? pair->local->length : pair->remote->length;
    for (uint64_t at = offset - offset % MESH_GPU_PAGE_BYTES; at < offset + length;
         at += MESH_GPU_PAGE_BYTES) {
        uint64_t key = (id << PAGE_BITS) + at / MESH_GPU_PAGE_BYTES;
        if (mesh_map_get(&self->pages, key))
            continue;
        mesh_map_add(&self->pages, key, self);
        struct mesh_extent *last = self->count ? &self->extents[self->count - 1] : NULL;
        if (!last || last->pair != pair || last->offset + last->length != at) {
            if (self->count == self->capacity)
                self->extents = mesh_grow(self->extents, &self->capacity, sizeof *self->extents);
            last = &self->extents[self->count++];
            *last = (struct mesh_extent){pair, at, 0};
        }
        last->length += MESH_MIN(MESH_GPU_PAGE_BYTES, limit - at);
    }
}

static void add_strided(struct mesh_footprint *self, const struct mesh_pair *pair, uint64_t origin)
{
    const struct mesh_strided *strided = pair->strided;
    enum mesh_side side = self->side;
    uint64_t span = (uint64_t)(strided->high[side] - strided->low[side]);
    uint64_t pieces = strided->bytes / strided->length;
    if (pieces / DENSE_PIECES > span / MESH_GPU_PAGE_BYTES) {
        add_range(self, pair, origin + (uint64_t)strided->low[side], span);
        return;
    }
    for (uint64_t piece = 0; piece < pieces;) {
        struct mesh_stride_run run = mesh_strided_run_at(strided, piece, 0);
        for (int64_t i = 0; i < (int64_t)run.count; i++)
            add_range(self, pair, origin + (uint64_t)(run.offsets[side] + i * run.strides[side]),
                      run.length);
        piece += run.count;
    }
}

void mesh_footprint_add(struct mesh_footprint *footprint, const struct mesh_piece *piece)
{
    uint64_t offset = footprint->side == MESH_LOCAL ? piece->local_offset : piece->remote_offset;
    if (piece->pair->strided)
        add_strided(footprint, piece->pair, offset);
    else
        add_range(footprint, piece->pair, offset, piece->length);
}

void mesh_footprint_free(struct mesh_footprint *footprint)
{
    mesh_map_clear(&footprint->pages);
    free(footprint->extents);
}

const struct mesh_region *mesh_footprint_find_remapped(const struct mesh_plan *plan)
{
    struct mesh_footprint footprint = {.side = MESH_LOCAL};
    for (size_t i = 0; i < plan->piece_count; i++)
        if (plan->pieces[i].pair->local->backing)
            mesh_footprint_add(&footprint, &plan->pieces[i]);
    const struct mesh_region *found = NULL;
    for (size_t i = 0; !found && i < footprint.count; i++) {
        const struct mesh_extent *extent = &footprint.extents[i];
        if (mesh_region_is_remapped_at(extent->pair->local, extent->offset, extent->length))
            found = extent->pair->local;
    }
    mesh_footprint_free(&footprint);
    return found;
}

/* A pair that has acquired its local region has only this piece. */
static void use_temporary_region(struct mesh_plan *plan, struct mesh_piece *piece)
{
    struct mesh_pair *pair = &plan->pairs[piece->pair - plan->pairs];
    struct mesh_region *old = pair->local;
    int64_t low = pair->strided ? pair->strided->low[MESH_LOCAL] : 0;
    uint64_t span =
        pair->strided ? (uint64_t)(pair->strided->high[MESH_LOCAL] - low) : piece->length;
    pair->local = mesh_region_new_temporary(old->base + (piece->local_offset + (uint64_t)low), span,
                                            plan->op == MESH_READ, old->gpu);
    piece->local_offset = (uint64_t)-low;
    plan->has_temporary_region = true;
    mesh_region_release(old);
}

const struct mesh_region *mesh_footprint_avoid_remapped(struct mesh_plan *plan)
{
    for (const struct mesh_region *region; (region = mesh_footprint_find_remapped(plan));) {
        uint64_t id = region->id; /* The region may be freed once the plan has released it. */
        for (struct mesh_piece *piece = plan->pieces; piece < plan->pieces + plan->piece_count;
             piece++) {
            if (piece->pair->local->id != id)
                continue;
            if (!piece->pair->has_acquired_local)
                return region;
            use_temporary_region(plan, piece);
        }
    }
    return NULL;
}
