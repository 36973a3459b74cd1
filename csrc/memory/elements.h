/* Which bytes of a region are elements of the strided view that was registered, and not gaps. */
#pragma once

#include "base/system.h"

struct mesh_elements {
    uint64_t dense_bytes; /* bytes that lie side by side */
    unsigned rank;
    struct mesh_stride {
        uint64_t count, bytes;
        uint64_t span; /* from the start of one step to the end of its last run */
    } axes[];          /* the shortest stride first */
};

/* For a view that spans `length` bytes. It reads `count` and `bytes` of each axis, and reorders
 * them. Null if the view has no gaps. The caller frees it. */
struct mesh_elements *mesh_elements_new(uint64_t length, struct mesh_stride *axes, unsigned rank);

/* For a range within the region. */
bool mesh_elements_cover(const struct mesh_elements *elements, uint64_t offset, uint64_t length);
