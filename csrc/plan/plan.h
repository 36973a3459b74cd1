/* A plan holds the descriptors of one transfer, and every transport shares this code.
 *
 * A piece is one contiguous range to copy between a local and a remote region. Pieces go in, are
 * checked once and merged with their neighbours, and come out as slices. A slice is as much of a
 * plan as one lane takes at a time. */
#pragma once

#include "memory/region.h"
#include "memory/remote_region.h"
#include "plan/strided.h"

/* The two regions that some pieces go between. */
struct mesh_pair {
    struct mesh_region *local;
    struct mesh_remote *remote;
    const struct mesh_strided
        /* If this is set, the pair has a single entry in `pieces`, which stands for the whole
         * descriptor. That entry's offsets are the two origins. */
        *strided;
    bool has_acquired_local; /* No handle keeps the local region alive, so the plan does. */
};

/* If `pair->strided` is set, one of these stands for all the pieces of that descriptor. */
struct mesh_piece {
    uint64_t local_offset, remote_offset, length;
    const struct mesh_pair *pair;
};

struct mesh_plan {
    enum mesh_op op;
    bool has_temporary_region; /* Some of its local memory is not registered. */
    bool involves_gpu;         /* Some memory at either end is on a GPU. */
    uint32_t gpus;             /* a bit for each GPU that holds some of its local memory */
    uint64_t bytes;
    uint64_t fragments; /* the number of contiguous pieces, counting those in strided descriptors */
    struct mesh_bounds {
        uint64_t low, high; /* addresses, which may lie well beyond the pieces */
        uint64_t bits; /* Its lowest set bit divides every length and every distance from `low`. */
    } destinations;    /* bounds on the pieces of mesh_plan_add, for overlap.h */
    size_t piece_count, pair_count;
    struct mesh_piece *pieces;
    struct mesh_pair *pairs; /* one for each sequence of pieces between the same two regions */
    struct mesh_strided *strided_list;
    int64_t *blocks; /* block indexes, from malloc, which the strided descriptors point into */
    struct mesh_piece only_piece;
    struct mesh_pair only_pair;
};

/* A position in a plan. Transports read pieces only through iter.h, so the layout above is
 * private. */
struct mesh_cursor {
    const struct mesh_piece *piece;
    uint64_t offset;
};

/* The counts are upper bounds. A plan points into itself and must not be moved. */
bool mesh_plan_init(struct mesh_plan *plan, enum mesh_op op, size_t pieces, size_t pairs,
                    struct mesh_error *error);
/* Leaves the plan empty, except for `op` and `bytes`. */
void mesh_plan_free(struct mesh_plan *plan);

/* Names the regions of the pieces that follow, and checks that they allow the operation. */
bool mesh_plan_select(struct mesh_plan *plan, struct mesh_region *local, struct mesh_remote *remote,
                      struct mesh_error *error);

/* Makes a strided descriptor that lasts as long as the plan. */
const struct mesh_strided *mesh_plan_new_strided(struct mesh_plan *plan, uint64_t itemsize,
                                                 struct mesh_axis *axes, unsigned rank,
                                                 struct mesh_error *error);

/* Adds the pieces of a strided descriptor, and uses up one piece and one pair of the plan's room.
 * The local side is any memory that the caller keeps alive and whose bounds it has checked. That
 * memory is looked up in `regions`. */
bool mesh_plan_add_strided(struct mesh_plan *plan, struct mesh_regions *regions,
                           const struct mesh_strided *strided, char *local_origin,
                           unsigned local_gpu, struct mesh_remote *remote, int64_t remote_origin,
                           struct mesh_error *error);

/* Cuts a slice: advances `cursor` by at most `*pieces` and `*bytes`, and sets those two to how far
 * it went. */
void mesh_plan_cut(const struct mesh_plan *plan, struct mesh_cursor *cursor, uint32_t *pieces,
                   uint32_t *bytes);

static inline bool mesh_plan_is_end(const struct mesh_plan *plan, struct mesh_cursor cursor)
{
    return cursor.piece == plan->pieces + plan->piece_count;
}

/* `bytes` must not exceed the rest of the cursor's piece. */
static inline void mesh_cursor_advance(struct mesh_cursor *cursor, uint64_t bytes)
{
    cursor->offset += bytes;
    if (cursor->offset == cursor->piece->length)
        *cursor = (struct mesh_cursor){cursor->piece + 1, 0};
}

static inline uint64_t mesh_pair_base(const struct mesh_pair *pair, enum mesh_side side)
{
    return side == MESH_LOCAL ? (uintptr_t)pair->local->base : pair->remote->address;
}

/* These are helpers of mesh_plan_add. The first says why a piece does not fit, and returns
 * false. */
bool mesh_plan_refuse(const struct mesh_piece *piece, size_t index, struct mesh_error *error);
bool mesh_plan_check_gaps(const struct mesh_piece *piece, struct mesh_error *error);

static inline __attribute__((always_inline)) bool
mesh_plan_add_towards(enum mesh_side destination, struct mesh_plan *plan, size_t index,
                      size_t count, const int64_t *local_offsets, const int64_t *remote_offsets,
                      const int64_t *lengths, size_t length_step, struct mesh_error *error)
{
    const struct mesh_pair *pair = &plan->pairs[plan->pair_count - 1];
    const uint64_t local_limit = pair->local->length, remote_limit = pair->remote->length;
    struct mesh_piece *const first = plan->pieces, *end = first + plan->piece_count;
    uint64_t bytes = plan->bytes, local_end = UINT64_MAX, remote_end = UINT64_MAX;
    /* The AND and the OR of the destination offsets, and the OR of the lengths. */
    uint64_t in_all = UINT64_MAX, in_any = 0, in_lengths = 0;
    if (end != first && end[-1].pair == pair) {
        local_end = end[-1].local_offset + end[-1].length;
        remote_end = end[-1].remote_offset + end[-1].length;
    }
    for (size_t i = 0; i < count; i++) {
        /* A negative number becomes a huge one, which fits nowhere. */
        uint64_t here = (uint64_t)local_offsets[i], there = (uint64_t)remote_offsets[i];
        uint64_t length = (uint64_t)lengths[i * length_step];
        if (!mesh_range_fits(here, length, local_limit) ||
            !mesh_range_fits(there, length, remote_limit))
            return mesh_plan_refuse(&(struct mesh_piece){here, there, length, pair}, index + i,
                                    error);
        if (here == local_end && there == remote_end)
            end[-1].length += length;
        else if (length)
            *end++ = (struct mesh_piece){here, there, length, pair};
        else
            continue;
        bytes += length;
        local_end = here + length;
        remote_end = there + length;
        in_all &= destination == MESH_LOCAL ? here : there;
        in_any |= destination == MESH_LOCAL ? here : there;
        in_lengths |= length;
    }
    for (size_t i = 0; (pair->local->elements || pair->remote->elements) && i < count; i++) {
        struct mesh_piece piece = {(uint64_t)local_offsets[i], (uint64_t)remote_offsets[i],
                                   (uint64_t)lengths[i * length_step], pair};
        if (!mesh_plan_check_gaps(&piece, error))
            return false;
    }
    /* No offset is less than the AND of them all, or more than their OR. */
    if (in_lengths) {
        struct mesh_bounds *bounds = &plan->destinations;
        uint64_t base = mesh_pair_base(pair, destination), low = base + in_all;
        if (!plan->piece_count)
            *bounds = (struct mesh_bounds){low, low, 0};
        bounds->bits |= (low - bounds->low) | (in_all ^ in_any) | in_lengths;
        bounds->low = MESH_MIN(bounds->low, low);
        bounds->high = MESH_MAX(bounds->high, base + in_any + in_lengths);
    }
    plan->fragments = plan->piece_count = (size_t)(end - first);
    plan->bytes = bytes;
    return true;
}

/* Adds `count` pieces; `index` numbers the first one in errors. With a `length_step` of 0 they
 * all have one length, and with 1 each has its own. It is inline because a single piece then costs
 * a quarter as much. */
static inline __attribute__((always_inline)) bool
mesh_plan_add(struct mesh_plan *plan, size_t index, size_t count, const int64_t *local_offsets,
              const int64_t *remote_offsets, const int64_t *lengths, size_t length_step,
              struct mesh_error *error)
{
    return plan->op == MESH_READ
               ? mesh_plan_add_towards(MESH_LOCAL, plan, index, count, local_offsets,
                                       remote_offsets, lengths, length_step, error)
               : mesh_plan_add_towards(MESH_REMOTE, plan, index, count, local_offsets,
                                       remote_offsets, lengths, length_step, error);
}
