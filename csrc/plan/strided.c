#include "plan/strided.h"

#include <string.h>

/* A stride run should hold at least this many pieces or bytes. Otherwise describing it costs more
 * than moving it. */
enum { LONG_RUN_PIECES = 8, LONG_RUN_BYTES = 256 };

static bool is_listed(const struct mesh_axis *axis)
{
    return axis->blocks[MESH_LOCAL];
}

/* Widens the descriptor's range by one axis. Returns false on overflow. */
static bool extend(struct mesh_strided *strided, const struct mesh_axis *axis, enum mesh_side side)
{
    int64_t first, last;
    mesh_axis_range(axis, side, &first, &last);
    return !__builtin_mul_overflow(first, axis->strides[side], &first) &&
           !__builtin_mul_overflow(last, axis->strides[side], &last) &&
           !__builtin_add_overflow(strided->low[side], MESH_MIN(first, last),
                                   &strided->low[side]) &&
           !__builtin_add_overflow(strided->high[side], MESH_MAX(first, last),
                                   &strided->high[side]);
}

static bool measure(struct mesh_strided *strided, const struct mesh_axis *axes, unsigned rank)
{
    for (unsigned i = 0; i < rank; i++)
        if (!axes[i].count)
            return true;
    int64_t bytes = strided->high[MESH_LOCAL] = strided->high[MESH_REMOTE] =
        (int64_t)strided->length;
    for (unsigned i = 0; i < rank; i++)
        if (__builtin_mul_overflow(bytes, axes[i].count, &bytes) ||
            !extend(strided, &axes[i], MESH_LOCAL) || !extend(strided, &axes[i], MESH_REMOTE))
            return false;
    strided->bytes = (uint64_t)bytes;
    return true;
}

/* Drops axes of one step, and sorts the rest so that the target's memory is visited in order. */
static unsigned arrange(struct mesh_axis *axes, unsigned rank)
{
    unsigned kept = 0;
    for (unsigned i = 0; i < rank; i++) {
        struct mesh_axis axis = axes[i];
        if (axis.count == 1 && !is_listed(&axis))
            continue;
        unsigned at = kept++;
        uint64_t stride = mesh_axis_stride(&axis, MESH_REMOTE);
        for (; at && mesh_axis_stride(&axes[at - 1], MESH_REMOTE) < stride; at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    return kept;
}

static bool continues(const struct mesh_axis *outer, const struct mesh_axis *inner)
{
    for (int side = 0; side < MESH_SIDES; side++)
        if ((uint64_t)outer->strides[side] != inner->count * (uint64_t)inner->strides[side])
            return false;
    return !is_listed(outer) && !is_listed(inner);
}

static unsigned join_axes(struct mesh_axis *axes, unsigned rank)
{
    unsigned kept = 0;
    for (unsigned i = 0; i < rank; i++) {
        struct mesh_axis axis = axes[i];
        if (kept && continues(&axes[kept - 1], &axis))
            axis.count *= axes[--kept].count;
        axes[kept++] = axis;
    }
    return kept;
}

static bool is_dense(const struct mesh_axis *axis, uint64_t length)
{
    return axis->strides[MESH_LOCAL] == (int64_t)length &&
           axis->strides[MESH_REMOTE] == (int64_t)length;
}

/* Makes a longer axis the last one if the stride runs would be too short. */
static void lengthen_runs(struct mesh_axis *axes, unsigned rank, uint64_t length)
{
    struct mesh_axis *last = &axes[rank - 1];
    if (last->count >= LONG_RUN_PIECES || last->count * length >= LONG_RUN_BYTES)
        return;
    for (unsigned i = rank - 1; i--;) {
        if (axes[i].count >= LONG_RUN_PIECES && !is_listed(&axes[i])) {
            struct mesh_axis longer = axes[i];
            axes[i] = *last;
            *last = longer;
            return;
        }
    }
}

struct mesh_strided *mesh_strided_new(uint64_t itemsize, struct mesh_axis *axes, unsigned rank,
                                      struct mesh_error *error)
{
    struct mesh_strided head = {.length = itemsize};
    if (itemsize > INT64_MAX || !measure(&head, axes, rank)) {
        mesh_fail(error, MESH_OUT_OF_BOUNDS, "the view's shape and strides overflow 64 bits");
        return NULL;
    }
    rank = head.bytes ? join_axes(axes, arrange(axes, rank)) : 0;
    if (rank && !is_listed(&axes[rank - 1]) && is_dense(&axes[rank - 1], itemsize))
        head.length *= axes[--rank].count;
    if (rank)
        lengthen_runs(axes, rank, head.length);
    head.rank = rank;
    struct mesh_strided *strided = mesh_alloc_zeroed(sizeof head + rank * sizeof *axes);
    *strided = head;
    memcpy(strided->axes, axes, rank * sizeof *axes);
    return strided;
}

static bool follows(const struct mesh_axis *axis, uint64_t step)
{
    return axis->blocks[MESH_LOCAL][step] == axis->blocks[MESH_LOCAL][step - 1] + 1 &&
           axis->blocks[MESH_REMOTE][step] == axis->blocks[MESH_REMOTE][step - 1] + 1;
}

struct mesh_stride_run mesh_strided_run_at(const struct mesh_strided *strided, uint64_t piece,
                                           uint64_t enough)
{
    const struct mesh_axis *last = &strided->axes[strided->rank - 1];
    uint64_t step = piece % last->count;
    struct mesh_stride_run stride_run = {strided->length,
                                         is_listed(last) ? 1 : last->count - step,
                                         {0, 0},
                                         {last->strides[MESH_LOCAL], last->strides[MESH_REMOTE]}};
    if (is_listed(last) && is_dense(last, strided->length))
        while (stride_run.length < enough && ++step < last->count && follows(last, step))
            stride_run.length += strided->length;

    for (unsigned i = strided->rank; i--;) {
        const struct mesh_axis *axis = &strided->axes[i];
        step = piece % axis->count;
        piece /= axis->count;
        for (int side = 0; side < MESH_SIDES; side++)
            stride_run.offsets[side] +=
                axis->strides[side] * (is_listed(axis) ? axis->blocks[side][step] : (int64_t)step);
    }
    return stride_run;
}
