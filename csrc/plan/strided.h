/* The pieces of a strided copy, described by a few numbers however many there are.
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
    const int64_t *blocks[MESH_SIDES]; /* the index that each step stands for; null: its number */
};

struct mesh_strided {
    struct mesh_strided *next;                 /* of its plan */
    uint64_t length, bytes;                    /* of one piece, and of them all */
    int64_t low[MESH_SIDES], high[MESH_SIDES]; /* the range that they lie in */
    unsigned rank;
    struct mesh_axis axes[];
};

/* Pieces that follow each other at a constant distance. */
struct mesh_stride_run {
    uint64_t length, count;
    int64_t offsets[MESH_SIDES], strides[MESH_SIDES];
};

/* Joins elements into the longest pieces that both sides allow. It reorders `axes`, and keeps
 * pointing at their blocks. The caller frees the grid. */
struct mesh_strided *mesh_strided_new(uint64_t itemsize, struct mesh_axis *axes, unsigned rank,
                                      struct mesh_error *error);

/* The row that begins with that piece. It may stop looking for neighbours after `enough` bytes. */
struct mesh_stride_run mesh_strided_run_at(const struct mesh_strided *strided, uint64_t piece,
                                           uint64_t enough);
