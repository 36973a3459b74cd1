#include "core/plan.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/engine.h"
#include "core/peer.h"

bool mr_plan_init(struct mr_plan *plan, enum mr_op op, size_t pieces, size_t pairs,
                  struct mr_error *error)
{
    plan->op = op;
    plan->bytes = plan->fragments = plan->piece_count = plan->pair_count = 0;
    plan->has_passing_memory = plan->involves_gpu = false;
    plan->gpus = 0;
    plan->grids = NULL;
    plan->blocks = NULL;
    plan->pieces =
        pieces > 1 ? reallocarray(NULL, pieces, sizeof *plan->pieces) : &plan->only_piece;
    plan->pairs = pairs > 1 ? reallocarray(NULL, pairs, sizeof *plan->pairs) : &plan->only_pair;
    if (plan->pieces && plan->pairs)
        return true;
    mr_plan_free(plan);
    return mr_fail(error, MR_OTHER, "no memory for a batch of %zu pieces; split it", pieces);
}

void mr_plan_free(struct mr_plan *plan)
{
    for (size_t i = 0; plan->grids && i < plan->pair_count; i++)
        if (plan->pairs[i].has_entered_local)
            mr_region_leave(plan->pairs[i].local);
    for (struct mr_grid *grid; (grid = plan->grids); free(grid))
        plan->grids = grid->next;
    if (plan->blocks)
        free(plan->blocks);
    plan->blocks = NULL;
    plan->piece_count = plan->pair_count = 0;
    if (plan->pieces != &plan->only_piece)
        free(plan->pieces);
    if (plan->pairs != &plan->only_pair)
        free(plan->pairs);
    plan->pieces = &plan->only_piece;
    plan->pairs = &plan->only_pair;
}

static bool is_allowed(enum mr_op op, const struct mr_remote *remote, struct mr_error *error)
{
    return remote->access & op ||
           mr_fail(error, MR_ACCESS_DENIED,
                   "peer '%s' registered '%s' with access \"%s\", which does not allow %s",
                   remote->peer->alias, remote->name, remote->access ? "r" : "none",
                   op == MR_READ ? "reads" : "writes");
}

static void note_gpus(struct mr_plan *plan, const struct mr_region *local,
                      const struct mr_remote *remote)
{
    plan->gpus |= 1u << local->gpu & ~1u;
    plan->involves_gpu |= local->gpu || remote->is_on_gpu;
}

bool mr_plan_select(struct mr_plan *plan, struct mr_region *local, struct mr_remote *remote,
                    struct mr_error *error)
{
    if (plan->pair_count) {
        const struct mr_pair *last = &plan->pairs[plan->pair_count - 1];
        if (last->local == local && last->remote == remote)
            return true;
    }
    if (!is_allowed(plan->op, remote, error))
        return false;
    if (plan->op == MR_READ && !local->writable)
        return mr_fail(error, MR_ACCESS_DENIED,
                       "local region '%s' is read-only memory, so a read cannot land in it",
                       local->name);
    plan->pairs[plan->pair_count++] = (struct mr_pair){.local = local, .remote = remote};
    note_gpus(plan, local, remote);
    return true;
}

bool mr_plan_refuse(const struct mr_piece *piece, size_t index, struct mr_error *error)
{
    const struct mr_region *local = piece->pair->local;
    const struct mr_remote *remote = piece->pair->remote;
    if (!mr_range_fits(piece->remote_offset, piece->length, remote->length))
        return mr_fail(error, MR_OUT_OF_BOUNDS,
                       "piece %zu: %" PRId64 " bytes at offset %" PRId64 " do not fit in region "
                       "'%s' of peer '%s', which has %" PRIu64 " bytes; nothing was moved",
                       index, (int64_t)piece->length, (int64_t)piece->remote_offset, remote->name,
                       remote->peer->alias, remote->length);
    return mr_fail(error, MR_OUT_OF_BOUNDS,
                   "piece %zu: %" PRId64 " bytes at offset %" PRId64 " do not fit in local region "
                   "'%s', which has %" PRIu64 " bytes; nothing was moved",
                   index, (int64_t)piece->length, (int64_t)piece->local_offset, local->name,
                   local->length);
}

bool mr_plan_check_gaps(const struct mr_piece *piece, struct mr_error *error)
{
    const struct mr_region *local = piece->pair->local;
    const struct mr_remote *remote = piece->pair->remote;
    bool is_local =
        local->elements && !mr_elements_cover(local->elements, piece->local_offset, piece->length);
    if (!is_local && (!remote->elements ||
                      mr_elements_cover(remote->elements, piece->remote_offset, piece->length)))
        return true;
    return mr_fail(error, MR_OUT_OF_BOUNDS,
                   "%" PRIu64 " bytes at offset %" PRIu64 " reach between the elements "
                   "of the %s strided view '%s'; nothing was moved",
                   piece->length, is_local ? piece->local_offset : piece->remote_offset,
                   is_local ? "local" : "peer's", is_local ? local->name : remote->name);
}

const struct mr_grid *mr_plan_new_grid(struct mr_plan *plan, uint64_t itemsize,
                                       struct mr_axis *axes, unsigned rank, struct mr_error *error)
{
    struct mr_grid *grid = mr_grid_new(itemsize, axes, rank, error);
    if (grid) {
        grid->next = plan->grids;
        plan->grids = grid;
    }
    return grid;
}

bool mr_plan_add_grid(struct mr_plan *plan, const struct mr_grid *grid, char *local_origin,
                      unsigned local_gpu, struct mr_remote *remote, int64_t remote_origin,
                      struct mr_error *error)
{
    if (!is_allowed(plan->op, remote, error))
        return false;
    uint64_t low[MR_SIDES], extent[MR_SIDES];
    for (int side = 0; side < MR_SIDES; side++) {
        low[side] = (uint64_t)grid->low[side];
        extent[side] = (uint64_t)grid->high[side] - low[side];
    }
    if (grid->bytes &&
        !mr_range_fits((uint64_t)remote_origin + low[MR_REMOTE], extent[MR_REMOTE], remote->length))
        return mr_fail(error, MR_OUT_OF_BOUNDS,
                       "the view does not fit in region '%s' of peer '%s', which has %" PRIu64
                       " bytes; nothing was moved",
                       remote->name, remote->peer->alias, remote->length);

    struct mr_region *local = mr_regions_enter_range(
        &remote->peer->engine->regions, (char *)((uintptr_t)local_origin + low[MR_LOCAL]),
        extent[MR_LOCAL], plan->op == MR_READ, local_gpu);
    note_gpus(plan, local, remote);
    struct mr_pair *pair = &plan->pairs[plan->pair_count++];
    *pair = (struct mr_pair){local, remote, grid->rank ? grid : NULL, true};
    plan->has_passing_memory |= mr_region_is_passing(local);
    if (grid->bytes) {
        plan->pieces[plan->piece_count++] =
            (struct mr_piece){(uintptr_t)local_origin - (uintptr_t)local->base,
                              (uint64_t)remote_origin, grid->bytes, pair};
        plan->bytes += grid->bytes;
        plan->fragments += grid->bytes / grid->length;
    }
    return true;
}

void mr_plan_cut(const struct mr_plan *plan, struct mr_cursor *cursor, uint32_t *pieces,
                 uint32_t *bytes)
{
    struct mr_cursor at = *cursor;
    uint32_t count = 0, room = *bytes;
    while (count < *pieces && room && !mr_plan_is_end(plan, at)) {
        uint64_t taken = MR_MIN(at.piece->length - at.offset, room), covered = 1;
        const struct mr_grid *grid = at.piece->pair->grid;
        if (grid) {
            uint64_t skipped = at.offset % grid->length;
            covered = MR_MIN((skipped + taken - 1) / grid->length + 1, *pieces - count);
            taken = MR_MIN(taken, covered * grid->length - skipped);
        }
        count += (uint32_t)covered;
        room -= (uint32_t)taken;
        mr_cursor_advance(&at, taken);
    }
    *cursor = at;
    *pieces = count;
    *bytes -= room;
}
