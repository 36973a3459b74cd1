/* Tells an owner that we have let go of its region, once no request for it can still be on its way.
 *
 * A NIC repeats a request that it thinks lost, and the copy can arrive after the transfer is done.
 * If the region has gone by then, the queue pair breaks. So such lanes first pass a fence: a
 * harmless request, which every earlier copy precedes. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_lane;
struct mesh_link;

/* Part of a link. Guarded by the peer's lock, though lanes may read `asked` without it. */
struct mesh_fences {
    _Atomic uint64_t asked;
    struct mesh_list releases; /* that wait for one, oldest first */
};

/* Needs the peer's lock. */
void mesh_fence_release(struct mesh_link *link, uint64_t region);
/* Under the lane's lock: nothing that it posted before `asked` was `number` can still arrive. */
void mesh_fence_pass(struct mesh_lane *lane, uint64_t number);
void mesh_fences_free(struct mesh_fences *fences);
