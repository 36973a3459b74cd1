/* For a region that was registered as a strided view, tells its elements from the gaps between
 * them. */
#pragma once

#include "base/system.h"

struct mesh_elements {
    uint64_t dense_bytes; /* the length of each block of adjacent elements */
    unsigned rank;
    struct mesh_stride {
        uint64_t count, bytes;
        /* from the start of one step along this axis to the end of its last element */
        uint64_t span;
    } axes[]; /* sorted, with the shortest stride first */
};

/* Describes a view that spans `length` bytes. It reads `count` and `bytes` of each axis, and
 * reorders the axes. Returns null if the view has no gaps. The caller frees the result. */
struct mesh_elements *mesh_elements_new(uint64_t length, struct mesh_stride *axes, unsigned rank);

/* Whether a range, which must lie within the region, touches no gap. */
bool mesh_elements_cover(const struct mesh_elements *elements, uint64_t offset, uint64_t length);
