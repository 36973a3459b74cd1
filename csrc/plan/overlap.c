/* Cheap proofs come first: a map of cells for a batch of pieces, and arithmetic on strides for
 * strided descriptors. Only what these cannot prove disjoint is listed piece by piece, sorted and
 * swept. */
#include "plan/overlap.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "plan/iter.h"

enum {
    MOST_CELLS_PER_PIECE = 128, /* Clearing a sparser map costs more than sorting. */
    LEAST_RADIX_SORTED = 64,
    RADIX_BITS = 9,
    MOST_LISTED = 1 << 24, /* pieces of strided descriptors, which otherwise take no memory */
};

struct range {
    uint64_t start, end; /* addresses at the destination */
    uint64_t shift;      /* the destination address minus the source address */
    const struct mesh_piece *piece;
};

enum verdict { DISJOINT, OVERLAPPING, TOO_MANY };

static enum mesh_side destination_of(const struct mesh_plan *plan)
{
    return plan->op == MESH_READ ? MESH_LOCAL : MESH_REMOTE;
}

static inline uint64_t offset_of(const struct mesh_piece *piece, enum mesh_side side)
{
    return side == MESH_LOCAL ? piece->local_offset : piece->remote_offset;
}

static inline uint64_t address_of(const struct mesh_piece *piece, enum mesh_side side)
{
    return mesh_pair_base(piece->pair, side) + offset_of(piece, side);
}

static struct range range_of(const struct mesh_piece *piece, enum mesh_side side)
{
    uint64_t start = address_of(piece, side);
    return (struct range){start, start + piece->length, start - address_of(piece, !side), piece};
}

static int by_start(const void *one, const void *other)
{
    const struct range *a = one, *b = other;
    return (a->start > b->start) - (a->start < b->start);
}

/* `ranges` must have room for 2 * `count` entries. Returns the half that holds the sorted ones. */
static struct range *sort(struct range *ranges, size_t count)
{
    uint64_t varying = 0;
    bool is_sorted = true;
    for (size_t i = 1; i < count; i++) {
        varying |= ranges[i].start ^ ranges[0].start;
        is_sorted &= ranges[i].start >= ranges[i - 1].start;
    }
    if (is_sorted)
        return ranges;
    if (count < LEAST_RADIX_SORTED) {
        qsort(ranges, count, sizeof *ranges, by_start);
        return ranges;
    }
    const uint64_t mask = (1u << RADIX_BITS) - 1;
    for (struct range *spare = ranges + count, *old; varying; spare = old) {
        int shift = __builtin_ctzll(varying);
        size_t places[(1u << RADIX_BITS) + 1] = {0};
        for (size_t i = 0; i < count; i++)
            places[(ranges[i].start >> shift & mask) + 1]++;
        for (size_t digit = 1; digit <= mask; digit++)
            places[digit] += places[digit - 1];
        for (size_t i = 0; i < count; i++)
            spare[places[ranges[i].start >> shift & mask]++] = ranges[i];
        varying &= ~(mask << shift);
        old = ranges;
        ranges = spare;
    }
    return ranges;
}

static struct range *allocate(size_t count)
{
    return reallocarray(NULL, count, 2 * sizeof(struct range));
}

/* Checks that ranges which overlap all have the same shift, and then frees `ranges`. */
static enum verdict sweep(struct range *ranges, size_t count, const struct mesh_piece **culprit)
{
    const struct range *sorted = sort(ranges, count);
    uint64_t end = 0;
    size_t i = 0;
    for (; i < count && (sorted[i].start >= end || sorted[i].shift == sorted[i - 1].shift); i++)
        end = MESH_MAX(end, sorted[i].end);
    if (i < count)
        *culprit = sorted[i].piece;
    free(ranges);
    return i < count ? OVERLAPPING : DISJOINT;
}

/* The size of a cell is the largest power of two that divides every address and length. The pieces
 * are disjoint if the cells that they touch add up to their total length. Setting a cell is only a
 * store, so no piece waits for another. */
static inline __attribute__((always_inline)) bool cells_are_disjoint(const struct mesh_plan *plan,
                                                                     enum mesh_side side)
{
    const struct mesh_piece *const first = plan->pieces, *const last = first + plan->piece_count;
    const int shift = __builtin_ctzll(plan->destinations.bits);
    const uint64_t low = plan->destinations.low, count = (plan->destinations.high - low) >> shift;
    uint8_t *cells = count <= MOST_CELLS_PER_PIECE * plan->piece_count ? calloc(count, 1) : NULL;
    if (!cells)
        return false;
    for (const struct mesh_piece *piece = first; piece < last;) {
        const struct mesh_pair *pair = piece->pair;
        const uint64_t base = mesh_pair_base(pair, side) - low;
        for (; piece < last && piece->pair == pair; piece++) {
            uint8_t *cell = cells + ((base + offset_of(piece, side)) >> shift);
            if (__builtin_expect(piece->length == UINT64_C(1) << shift, true))
                *cell = 1;
            else
                memset(cell, 1, piece->length >> shift);
        }
    }
    uint64_t marked = 0;
    for (uint64_t at = 0; at < count; at += UINT16_MAX) {
        uint16_t some = 0; /* A narrow type lets the compiler vectorise the sum. */
        for (uint64_t i = at; i < MESH_MIN(count, at + UINT16_MAX); i++)
            some += cells[i];
        marked += some;
    }
    free(cells);
    return marked == plan->bytes >> shift;
}

static enum verdict search_batch(const struct mesh_plan *plan, const struct mesh_piece **culprit)
{
    enum mesh_side side = destination_of(plan);
    if (side == MESH_LOCAL ? cells_are_disjoint(plan, MESH_LOCAL)
                           : cells_are_disjoint(plan, MESH_REMOTE))
        return DISJOINT;
    struct range *ranges = allocate(plan->piece_count);
    if (!ranges)
        return TOO_MANY;
    for (size_t i = 0; i < plan->piece_count; i++)
        ranges[i] = range_of(&plan->pieces[i], side);
    return sweep(ranges, plan->piece_count, culprit);
}

/* Returns the distance from the axis's lowest index to its highest. */
static uint64_t steps_of(const struct mesh_axis *axis, enum mesh_side side)
{
    int64_t first, last;
    mesh_axis_range(axis, side, &first, &last);
    return (uint64_t)(last - first);
}

static enum verdict search_blocks(const struct mesh_axis *axis, enum mesh_side side)
{
    struct range *ranges = allocate(axis->count);
    if (!ranges)
        return TOO_MANY;
    for (uint64_t i = 0; i < axis->count; i++) {
        uint64_t block = (uint64_t)axis->blocks[side][i];
        ranges[i] =
            (struct range){block, block + 1, block - (uint64_t)axis->blocks[!side][i], NULL};
    }
    return sweep(ranges, axis->count, &(const struct mesh_piece *){NULL});
}

/* Whether each axis steps over everything that the axes of shorter stride span, and lists no block
 * twice. If so, the descriptor does not overlap itself. */
static bool is_nested(const struct mesh_strided *strided, enum mesh_side side)
{
    uint64_t steps[MESH_MAX_AXES];
    for (unsigned i = 0; i < strided->rank; i++)
        steps[i] = steps_of(&strided->axes[i], side);
    for (unsigned i = 0; i < strided->rank; i++) {
        const struct mesh_axis *axis = &strided->axes[i];
        uint64_t stride = mesh_axis_stride(axis, side), inner = strided->length;
        for (unsigned other = 0; other < strided->rank; other++)
            if (other != i && mesh_axis_stride(&strided->axes[other], side) <= stride)
                inner += steps[other] * mesh_axis_stride(&strided->axes[other], side);
        if ((steps[i] && stride < inner) ||
            (axis->blocks[side] && search_blocks(axis, side) != DISJOINT))
            return false;
    }
    return true;
}

/* Finds each descriptor's phase, which is the part of a period that it stays within. The start of
 * its extent is saved in `shift`. Returns false if a descriptor has no phase. */
static bool find_phases(const struct range *extents, size_t count, enum mesh_side side,
                        uint64_t period, struct range *phases)
{
    uint64_t lowest = UINT64_MAX;
    for (size_t i = 0; i < count; i++)
        lowest = MESH_MIN(lowest, extents[i].start);
    for (size_t i = 0; i < count; i++) {
        const struct mesh_strided *strided = extents[i].piece->pair->strided;
        uint64_t start = (extents[i].start - lowest) % period;
        uint64_t end = start + (strided ? strided->length : extents[i].piece->length);
        for (unsigned axis = 0; strided && axis < strided->rank; axis++)
            if (mesh_axis_stride(&strided->axes[axis], side) % period)
                end += steps_of(&strided->axes[axis], side) *
                       mesh_axis_stride(&strided->axes[axis], side);
        if (end > period)
            return false;
        phases[i] = (struct range){start, end, extents[i].start, extents[i].piece};
    }
    return true;
}

/* Whether the descriptors stay in different parts of a period, as the columns of one matrix do. The
 * periods are the strides of `axes`. Each is tried on the descriptors that the earlier ones did not
 * separate. */
static bool phases_are_disjoint(const struct range *extents, size_t count, enum mesh_side side,
                                const struct mesh_axis *axes, unsigned rank)
{
    if (count == 1 || !rank)
        return count == 1;
    uint64_t period = mesh_axis_stride(axes, side);
    struct range *ranges = period ? allocate(count) : NULL;
    if (!ranges || !find_phases(extents, count, side, period, ranges)) {
        free(ranges);
        return phases_are_disjoint(extents, count, side, axes + 1, rank - 1);
    }
    struct range *phases = sort(ranges, count);
    bool are_disjoint = true;
    for (size_t first = 0, next; are_disjoint && first < count; first = next) {
        uint64_t end = phases[first].end;
        for (next = first; next < count && phases[next].start < end; next++) {
            end = MESH_MAX(end, phases[next].end);
            phases[next].start = phases[next].shift;
        }
        are_disjoint = phases_are_disjoint(phases + first, next - first, side, axes + 1, rank - 1);
    }
    free(ranges);
    return are_disjoint;
}

static bool is_repeat(const struct range *one, const struct range *other)
{
    const struct mesh_strided *a = one->piece->pair->strided, *b = other->piece->pair->strided;
    return a && b && one->start == other->start && one->shift == other->shift &&
           a->length == b->length && a->rank == b->rank &&
           !memcmp(a->axes, b->axes, a->rank * sizeof *a->axes);
}

/* Tries to prove disjoint a group of pieces whose extents overlap. `*nested` remembers the latest
 * descriptor that passed is_nested. */
static bool strides_are_disjoint(const struct range *extents, size_t count, enum mesh_side side,
                                 const struct mesh_strided **nested)
{
    size_t repeats = 0;
    for (size_t i = 0; i < count; i++) {
        const struct mesh_strided *strided = extents[i].piece->pair->strided;
        if (strided && strided != *nested && !is_nested(strided, side))
            return false;
        *nested = strided;
        repeats += i && is_repeat(&extents[0], &extents[i]);
    }
    const struct mesh_strided *first = extents->piece->pair->strided;
    return repeats == count - 1 ||
           (first && phases_are_disjoint(extents, count, side, first->axes, first->rank));
}

static enum verdict search_listed(const struct range *extents, size_t count, enum mesh_side side,
                                  const struct mesh_piece **culprit)
{
    uint64_t most = 0;
    for (size_t i = 0; i < count && most <= MOST_LISTED; i++) {
        const struct mesh_strided *strided = extents[i].piece->pair->strided;
        most += strided ? strided->bytes / strided->length : 1;
    }
    struct range *ranges = most <= MOST_LISTED ? allocate(most) : NULL, *end = ranges;
    *culprit = extents->piece;
    if (!ranges)
        return TOO_MANY;
    for (const struct range *extent = extents; extent < extents + count; extent++) {
        const struct mesh_strided *strided = extent->piece->pair->strided;
        if (!strided)
            *end++ = *extent;
        for (uint64_t i = 0; strided && i < strided->bytes / strided->length; i++) {
            struct mesh_stride_run stride_run = mesh_strided_run_at(strided, i, 0);
            struct mesh_piece part = *extent->piece;
            part.local_offset += (uint64_t)stride_run.offsets[MESH_LOCAL];
            part.remote_offset += (uint64_t)stride_run.offsets[MESH_REMOTE];
            part.length = strided->length;
            *end = range_of(&part, side);
            end++->piece = extent->piece;
        }
    }
    return sweep(ranges, most, culprit);
}

static enum verdict search_strided(const struct mesh_plan *plan, const struct mesh_piece **culprit)
{
    enum mesh_side side = destination_of(plan);
    size_t count = plan->piece_count;
    struct range *ranges = allocate(count);
    if (!ranges)
        return TOO_MANY;
    for (size_t i = 0; i < count; i++) {
        const struct mesh_strided *strided = plan->pieces[i].pair->strided;
        ranges[i] = range_of(&plan->pieces[i], side);
        if (strided) {
            ranges[i].end = ranges[i].start + (uint64_t)strided->high[side];
            ranges[i].start += (uint64_t)strided->low[side];
        }
    }
    const struct range *extents = sort(ranges, count);
    const struct mesh_strided *nested = NULL;
    enum verdict verdict = DISJOINT;
    for (size_t first = 0, next; first < count && verdict == DISJOINT; first = next) {
        uint64_t end = extents[first].end;
        for (next = first + 1; next < count && extents[next].start < end; next++)
            end = MESH_MAX(end, extents[next].end);
        if (!strides_are_disjoint(extents + first, next - first, side, &nested))
            verdict = search_listed(extents + first, next - first, side, culprit);
    }
    free(ranges);
    return verdict;
}

bool mesh_overlap_search(const struct mesh_plan *plan, struct mesh_error *error)
{
    const struct mesh_piece *culprit = plan->pieces;
    enum verdict verdict = (plan->strided_list ? search_strided : search_batch)(plan, &culprit);
    const struct mesh_remote *remote = culprit->pair->remote;
    if (verdict == TOO_MANY)
        return mesh_fail(error, MESH_OTHER,
                         "the destinations of this transfer may overlap, and its %" PRIu64
                         " pieces are too many to compare; split it",
                         plan->fragments);
    return verdict == DISJOINT ||
           mesh_fail(error, MESH_OTHER,
                     "destinations overlap in this %s '%s' of peer '%s', so some bytes would have "
                     "two sources; nothing was moved",
                     plan->op == MESH_READ ? "read from" : "write to", remote->name,
                     remote->peer_alias);
}
