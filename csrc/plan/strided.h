/* A strided descriptor describes the pieces of a strided copy by a few numbers, however many pieces
 * there are.
 *
 * Its pieces have one length, and are numbered with the last axis varying fastest. Offsets are from
 * each side's origin, where every index is 0, and may be negative. */
#pragma once

#include "base/system.h"

enum { MESH_MAX_AXES = 64 };

enum mesh_side { MESH_LOCAL, MESH_REMOTE, MESH_SIDES };

struct mesh_axis {
    uint64_t count;
    int64_t strides[MESH_SIDES];
    /* The index that each step stands for. If this is null, step i is index i. */
    const int64_t *blocks[MESH_SIDES];
};

struct mesh_strided {
    struct mesh_strided *next;                 /* the next in its plan */
    uint64_t length, bytes;                    /* the size of one piece, and of all pieces */
    int64_t low[MESH_SIDES], high[MESH_SIDES]; /* the range of offsets that they lie in */
    unsigned rank;
    struct mesh_axis axes[];
};

/* A stride run is a sequence of pieces that follow each other at a constant distance. */
struct mesh_stride_run {
    uint64_t length, count;
    int64_t offsets[MESH_SIDES], strides[MESH_SIDES];
};

/* Finds the lowest and the highest index of an axis that has at least one step. */
static inline void mesh_axis_range(const struct mesh_axis *axis, enum mesh_side side,
                                   int64_t *first, int64_t *last)
{
    const int64_t *blocks = axis->blocks[side];
    int64_t least = blocks ? blocks[0] : 0, most = blocks ? blocks[0] : (int64_t)axis->count - 1;
    for (uint64_t i = 1; blocks && i < axis->count; i++) {
        least = MESH_MIN(least, blocks[i]);
        most = MESH_MAX(most, blocks[i]);
    }
    *first = least;
    *last = most;
}

/* Returns the magnitude of an axis's stride. */
static inline uint64_t mesh_axis_stride(const struct mesh_axis *axis, enum mesh_side side)
{
    int64_t stride = axis->strides[side];
    return stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
}

/* Joins elements into the longest pieces that both sides allow. It reorders `axes`, and the result
 * keeps pointing at their `blocks`. The caller frees the result. */
struct mesh_strided *mesh_strided_new(uint64_t itemsize, struct mesh_axis *axes, unsigned rank,
                                      struct mesh_error *error);

/* Returns the stride run that begins with the piece of that number. It may stop merging adjacent
 * blocks after `enough` bytes. */
struct mesh_stride_run mesh_strided_run_at(const struct mesh_strided *strided, uint64_t piece,
                                           uint64_t enough);
