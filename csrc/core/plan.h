/* The descriptor pipeline that every transport shares: pieces go in, are checked once and merged
 * with their neighbours, and come out as slices cut to a lane's limits. */
#pragma once

#include "core/grid.h"
#include "core/region.h"
#include "core/remote.h"

struct mr_pair {
    struct mr_region *local;
    struct mr_remote *remote;
    const struct mr_grid *grid; /* if set, its one piece is all of this, from the two origins */
    bool has_entered_local;     /* no handle keeps that region, so the plan does */
};

struct mr_piece {
    uint64_t local_offset, remote_offset, length;
    const struct mr_pair *pair;
};

struct mr_plan {
    enum mr_op op;
    bool has_passing_memory; /* some of its local memory is not registered */
    bool involves_gpu;       /* at either end */
    uint32_t gpus;           /* a bit for each that has some of its local memory */
    uint64_t bytes;
    uint64_t fragments; /* contiguous pieces, with those of its grids counted */
    struct mr_bounds {
        uint64_t low, high; /* addresses, perhaps well beyond the pieces */
        uint64_t bits;      /* the lowest one set divides every length and distance from `low` */
    } destinations;         /* of the pieces of mr_plan_add, for overlap.h */
    size_t piece_count, pair_count;
    struct mr_piece *pieces;
    struct mr_pair *pairs; /* one for each run of pieces between the same two regions */
    struct mr_grid *grids;
    int64_t *blocks; /* from malloc; its grids point into this */
    struct mr_piece only_piece;
    struct mr_pair only_pair;
};

/* A place in a plan. Transports read pieces only through walk.h, so the layout above is private. */
struct mr_cursor {
    const struct mr_piece *piece;
    uint64_t offset;
};

/* The counts are upper bounds. A plan points into itself and must not be moved. */
bool mr_plan_init(struct mr_plan *plan, enum mr_op op, size_t pieces, size_t pairs,
                  struct mr_error *error);
void mr_plan_free(struct mr_plan *plan); /* leaves it empty, but for `op` and `bytes` */

/* Names the regions of the pieces that follow, and checks that they allow the operation. */
bool mr_plan_select(struct mr_plan *plan, struct mr_region *local, struct mr_remote *remote,
                    struct mr_error *error);

/* Makes a grid that lasts as long as the plan. */
const struct mr_grid *mr_plan_new_grid(struct mr_plan *plan, uint64_t itemsize,
                                       struct mr_axis *axes, unsigned rank, struct mr_error *error);

/* Adds a grid's pieces. The local side is any memory that the caller keeps alive, and whose bounds
 * the caller has checked. It takes one piece and one pair of the plan's room. */
bool mr_plan_add_grid(struct mr_plan *plan, const struct mr_grid *grid, char *local_origin,
                      unsigned local_gpu, struct mr_remote *remote, int64_t remote_origin,
                      struct mr_error *error);

/* Moves `cursor` over at most that many pieces and bytes, and says how far it went. */
void mr_plan_cut(const struct mr_plan *plan, struct mr_cursor *cursor, uint32_t *pieces,
                 uint32_t *bytes);

static inline bool mr_plan_is_end(const struct mr_plan *plan, struct mr_cursor cursor)
{
    return cursor.piece == plan->pieces + plan->piece_count;
}

/* By no more than the rest of its piece. */
static inline void mr_cursor_advance(struct mr_cursor *cursor, uint64_t bytes)
{
    cursor->offset += bytes;
    if (cursor->offset == cursor->piece->length)
        *cursor = (struct mr_cursor){cursor->piece + 1, 0};
}

static inline uint64_t mr_pair_base(const struct mr_pair *pair, enum mr_side side)
{
    return side == MR_LOCAL ? (uintptr_t)pair->local->base : pair->remote->address;
}

/* For mr_plan_add. The first says why a piece does not fit, and returns false. */
bool mr_plan_refuse(const struct mr_piece *piece, size_t index, struct mr_error *error);
bool mr_plan_check_gaps(const struct mr_piece *piece, struct mr_error *error);

static inline __attribute__((always_inline)) bool
mr_plan_add_towards(enum mr_side destination, struct mr_plan *plan, size_t index, size_t count,
                    const int64_t *local_offsets, const int64_t *remote_offsets,
                    const int64_t *lengths, size_t length_step, struct mr_error *error)
{
    const struct mr_pair *pair = &plan->pairs[plan->pair_count - 1];
    const uint64_t local_limit = pair->local->length, remote_limit = pair->remote->length;
    struct mr_piece *const first = plan->pieces, *end = first + plan->piece_count;
    uint64_t bytes = plan->bytes, local_end = UINT64_MAX, remote_end = UINT64_MAX;
    uint64_t in_all = UINT64_MAX, in_any = 0, in_lengths = 0; /* bits */
    if (end != first && end[-1].pair == pair) {
        local_end = end[-1].local_offset + end[-1].length;
        remote_end = end[-1].remote_offset + end[-1].length;
    }
    for (size_t i = 0; i < count; i++) {
        /* A negative number becomes a huge one, which fits nowhere. */
        uint64_t here = (uint64_t)local_offsets[i], there = (uint64_t)remote_offsets[i];
        uint64_t length = (uint64_t)lengths[i * length_step];
        if (!mr_range_fits(here, length, local_limit) ||
            !mr_range_fits(there, length, remote_limit))
            return mr_plan_refuse(&(struct mr_piece){here, there, length, pair}, index + i, error);
        if (here == local_end && there == remote_end)
            end[-1].length += length;
        else if (length)
            *end++ = (struct mr_piece){here, there, length, pair};
        else
            continue;
        bytes += length;
        local_end = here + length;
        remote_end = there + length;
        in_all &= destination == MR_LOCAL ? here : there;
        in_any |= destination == MR_LOCAL ? here : there;
        in_lengths |= length;
    }
    for (size_t i = 0; (pair->local->elements || pair->remote->elements) && i < count; i++) {
        struct mr_piece piece = {(uint64_t)local_offsets[i], (uint64_t)remote_offsets[i],
                                 (uint64_t)lengths[i * length_step], pair};
        if (!mr_plan_check_gaps(&piece, error))
            return false;
    }
    /* No number is below the bits that all have, or above those that any has. */
    if (in_lengths) {
        struct mr_bounds *bounds = &plan->destinations;
        uint64_t base = mr_pair_base(pair, destination), low = base + in_all;
        if (!plan->piece_count)
            *bounds = (struct mr_bounds){low, low, 0};
        bounds->bits |= (low - bounds->low) | (in_all ^ in_any) | in_lengths;
        bounds->low = MR_MIN(bounds->low, low);
        bounds->high = MR_MAX(bounds->high, base + in_any + in_lengths);
    }
    plan->fragments = plan->piece_count = (size_t)(end - first);
    plan->bytes = bytes;
    return true;
}

/* Adds `count` pieces; `index` numbers the first one in errors. With a `length_step` of 0 they
 * all have one length, and with 1 each has its own. It is inline because a single piece then costs
 * a quarter as much. */
static inline __attribute__((always_inline)) bool
mr_plan_add(struct mr_plan *plan, size_t index, size_t count, const int64_t *local_offsets,
            const int64_t *remote_offsets, const int64_t *lengths, size_t length_step,
            struct mr_error *error)
{
    return plan->op == MR_READ ? mr_plan_add_towards(MR_LOCAL, plan, index, count, local_offsets,
                                                     remote_offsets, lengths, length_step, error)
                               : mr_plan_add_towards(MR_REMOTE, plan, index, count, local_offsets,
                                                     remote_offsets, lengths, length_step, error);
}
