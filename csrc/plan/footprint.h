/* A footprint lists the GPU pages that some pieces of a plan touch, each of them once. Asking
 * whether memory has been remapped takes a driver call for each mapping, and a few blocks of a
 * large cache must not pay for all of it. Pages are counted from the start of their region. */
#pragma once

#include "plan/plan.h"

/* Start with zeroes and a `side`. It points into the plan, and must not outlive that. */
struct mesh_footprint {
    enum mesh_side side;
    struct mesh_map pages;
    size_t count, capacity;
    struct mesh_extent {
        const struct mesh_pair *pair;
        uint64_t offset, length; /* adjacent pages, cut off at the end of the region */
    } *extents;
};

/* The piece is an entry of the plan, and its region on that side must be a registered one. */
void mesh_footprint_add(struct mesh_footprint *footprint, const struct mesh_piece *piece);
void mesh_footprint_free(struct mesh_footprint *footprint);

/* Returns a local region that has been remapped where the plan touches it, or null. A NIC may have
 * the old memory of such a region. */
const struct mesh_region *mesh_footprint_find_remapped(const struct mesh_plan *plan);
/* The same, but a region that the plan found by address is replaced by a temporary one instead. The
 * transfer must not have started. */
const struct mesh_region *mesh_footprint_avoid_remapped(struct mesh_plan *plan);
