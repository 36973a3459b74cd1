/* Tells an owner that we have released its region, once no request for it can still be on its way.
 *
 * A NIC repeats a request that it thinks lost, and the repeat can arrive after the transfer is
 * done. If the region has gone by then, the queue pair breaks. So lanes with `needs_fences` first
 * pass a fence, which is a harmless request that arrives after every earlier repeat. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_lane;
struct mesh_link;

/* Part of a link. The peer's lock guards it, though lanes may read `asked` without the lock. Fences
 * are numbered, and `asked` is the latest. */
struct mesh_fences {
    _Atomic uint64_t asked;
    struct mesh_list releases; /* the RELEASED frames that wait for a fence, oldest first */
    struct mesh_fence_hold *holds;
};

/* Holds back the RELEASED frames that are asked for after it began. */
struct mesh_fence_hold {
    struct mesh_fence_hold *next;
    uint64_t fence; /* the latest when it began */
};

/* A transport whose rkeys take time to release calls these two, under the peer's lock. */
void mesh_fence_hold(struct mesh_link *link, struct mesh_fence_hold *hold);
void mesh_fence_end_hold(struct mesh_link *link, struct mesh_fence_hold *hold);

/* Sends RELEASED for the region once every lane has passed a new fence. Needs the peer's lock. */
void mesh_fence_release(struct mesh_link *link, uint64_t region);
/* A transport calls this, under the lane's lock, when nothing that the lane posted before `asked`
 * reached `number` can still arrive. */
void mesh_fence_pass(struct mesh_lane *lane, uint64_t number);
