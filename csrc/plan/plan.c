#include "plan/plan.h"

#include <inttypes.h>
#include <stdlib.h>

bool mesh_plan_init(struct mesh_plan *plan, enum mesh_op op, size_t pieces, size_t pairs,
                    struct mesh_error *error)
{
    plan->op = op;
    plan->bytes = plan->fragments = plan->piece_count = plan->pair_count = 0;
    plan->has_temporary_region = plan->involves_gpu = false;
    plan->gpus = 0;
    plan->strided_list = NULL;
    plan->blocks = NULL;
    plan->pieces =
        pieces > 1 ? reallocarray(NULL, pieces, sizeof *plan->pieces) : &plan->only_piece;
    plan->pairs = pairs > 1 ? reallocarray(NULL, pairs, sizeof *plan->pairs) : &plan->only_pair;
    if (plan->pieces && plan->pairs)
        return true;
    mesh_plan_free(plan);
    return mesh_fail(error, MESH_OTHER, "no memory for a batch of %zu pieces; split it", pieces);
}

void mesh_plan_free(struct mesh_plan *plan)
{
    for (size_t i = 0; plan->strided_list && i < plan->pair_count; i++)
        if (plan->pairs[i].has_acquired_local)
            mesh_region_release(plan->pairs[i].local);
    for (struct mesh_strided *strided; (strided = plan->strided_list); free(strided))
        plan->strided_list = strided->next;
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

static bool is_allowed(enum mesh_op op, const struct mesh_remote *remote, struct mesh_error *error)
{
    return remote->access & op ||
           mesh_fail(error, MESH_ACCESS_DENIED,
                     "peer '%s' registered '%s' with access \"%s\", which does not allow %s",
                     remote->peer_alias, remote->name, remote->access ? "r" : "none",
                     op == MESH_READ ? "reads" : "writes");
}

static void note_gpus(struct mesh_plan *plan, const struct mesh_region *local,
                      const struct mesh_remote *remote)
{
    plan->gpus |= 1u << local->gpu & ~1u;
    plan->involves_gpu |= local->gpu || remote->is_on_gpu;
}

bool mesh_plan_select(struct mesh_plan *plan, struct mesh_region *local, struct mesh_remote *remote,
                      struct mesh_error *error)
{
    if (plan->pair_count) {
        const struct mesh_pair *last = &plan->pairs[plan->pair_count - 1];
        if (last->local == local && last->remote == remote)
            return true;
    }
    if (!is_allowed(plan->op, remote, error))
        return false;
    if (plan->op == MESH_READ && !local->writable)
        return mesh_fail(error, MESH_ACCESS_DENIED,
                         "local region '%s' is read-only memory, so a read cannot land in it",
                         local->name);
    plan->pairs[plan->pair_count++] = (struct mesh_pair){.local = local, .remote = remote};
    note_gpus(plan, local, remote);
    return true;
}

bool mesh_plan_refuse(const struct mesh_piece *piece, size_t index, struct mesh_error *error)
{
    const struct mesh_region *local = piece->pair->local;
    const struct mesh_remote *remote = piece->pair->remote;
    if (!mesh_range_fits(piece->remote_offset, piece->length, remote->length))
        return mesh_fail(error, MESH_OUT_OF_BOUNDS,
                         "piece %zu: %" PRId64 " bytes at offset %" PRId64 " do not fit in region "
                         "'%s' of peer '%s', which has %" PRIu64 " bytes; nothing was moved",
                         index, (int64_t)piece->length, (int64_t)piece->remote_offset, remote->name,
                         remote->peer_alias, remote->length);
    return mesh_fail(
        error, MESH_OUT_OF_BOUNDS,
        "piece %zu: %" PRId64 " bytes at offset %" PRId64 " do not fit in local region "
        "'%s', which has %" PRIu64 " bytes; nothing was moved",
        index, (int64_t)piece->length, (int64_t)piece->local_offset, local->name, local->length);
}

bool mesh_plan_check_gaps(const struct mesh_piece *piece, struct mesh_error *error)
{
    const struct mesh_region *local = piece->pair->local;
    const struct mesh_remote *remote = piece->pair->remote;
    bool is_local = local->elements &&
                    !mesh_elements_cover(local->elements, piece->local_offset, piece->length);
    if (!is_local && (!remote->elements ||
                      mesh_elements_cover(remote->elements, piece->remote_offset, piece->length)))
        return true;
    return mesh_fail(error, MESH_OUT_OF_BOUNDS,
                     "%" PRIu64 " bytes at offset %" PRIu64 " reach between the elements "
                     "of the %s strided view '%s'; nothing was moved",
                     piece->length, is_local ? piece->local_offset : piece->remote_offset,
                     is_local ? "local" : "peer's", is_local ? local->name : remote->name);
}

const struct mesh_strided *mesh_plan_new_strided(struct mesh_plan *plan, uint64_t itemsize,
                                                 struct mesh_axis *axes, unsigned rank,
                                                 struct mesh_error *error)
{
    struct mesh_strided *strided = mesh_strided_new(itemsize, axes, rank, error);
    if (strided) {
        strided->next = plan->strided_list;
        plan->strided_list = strided;
    }
    return strided;
}

bool mesh_plan_add_strided(struct mesh_plan *plan, struct mesh_regions *regions,
                           const struct mesh_strided *strided, char *local_origin,
                           unsigned local_gpu, struct mesh_remote *remote, int64_t remote_origin,
                           struct mesh_error *error)
{
    if (!is_allowed(plan->op, remote, error))
        return false;
    uint64_t low[MESH_SIDES], extent[MESH_SIDES];
    for (int side = 0; side < MESH_SIDES; side++) {
        low[side] = (uint64_t)strided->low[side];
        extent[side] = (uint64_t)strided->high[side] - low[side];
    }
    if (strided->bytes && !mesh_range_fits((uint64_t)remote_origin + low[MESH_REMOTE],
                                           extent[MESH_REMOTE], remote->length))
        return mesh_fail(error, MESH_OUT_OF_BOUNDS,
                         "the view does not fit in region '%s' of peer '%s', which has %" PRIu64
                         " bytes; nothing was moved",
                         remote->name, remote->peer_alias, remote->length);

    struct mesh_region *local =
        mesh_regions_acquire_range(regions, (char *)((uintptr_t)local_origin + low[MESH_LOCAL]),
                                   extent[MESH_LOCAL], plan->op == MESH_READ, local_gpu);
    note_gpus(plan, local, remote);
    struct mesh_pair *pair = &plan->pairs[plan->pair_count++];
    *pair = (struct mesh_pair){local, remote, strided->rank ? strided : NULL, true};
    plan->has_temporary_region |= mesh_region_is_temporary(local);
    if (strided->bytes) {
        plan->pieces[plan->piece_count++] =
            (struct mesh_piece){(uintptr_t)local_origin - (uintptr_t)local->base,
                                (uint64_t)remote_origin, strided->bytes, pair};
        plan->bytes += strided->bytes;
        plan->fragments += strided->bytes / strided->length;
    }
    return true;
}

void mesh_plan_cut(const struct mesh_plan *plan, struct mesh_cursor *cursor, uint32_t *pieces,
                   uint32_t *bytes)
{
    struct mesh_cursor at = *cursor;
    uint32_t count = 0, room = *bytes;
    while (count < *pieces && room && !mesh_plan_is_end(plan, at)) {
        uint64_t taken = MESH_MIN(at.piece->length - at.offset, room), covered = 1;
        const struct mesh_strided *strided = at.piece->pair->strided;
        if (strided) {
            uint64_t skipped = at.offset % strided->length;
            covered = MESH_MIN((skipped + taken - 1) / strided->length + 1, *pieces - count);
            taken = MESH_MIN(taken, covered * strided->length - skipped);
        }
        count += (uint32_t)covered;
        room -= (uint32_t)taken;
        mesh_cursor_advance(&at, taken);
    }
    *cursor = at;
    *pieces = count;
    *bytes -= room;
}
