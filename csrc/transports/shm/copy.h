/* Lanes that copy to and from the peer's memory themselves, with no help from its threads. */
#pragma once

#include "transports/shm/link.h"

/* The kernel spends about as long on each range of the target as on copying this many bytes. */
enum { MESH_SHM_MOST_SIEVED = 2 * MESH_KIB };

/* Whether CMA should read the gap before a piece too, and discard it, which MPI-IO calls data
 * sieving. It never reads the gaps of a registered view, which are not part of the region. */
static inline bool mesh_shm_sieves(enum mesh_op op, const struct mesh_pair *pair, uint64_t length,
                                   uint64_t gap)
{
    return op == MESH_READ && !mesh_shm_rkey_of(pair)->has_gaps &&
           gap <= MESH_MIN(length, MESH_SHM_MOST_SIEVED);
}

/* The `move_at_once` operation of `struct mesh_transport`. */
bool mesh_shm_copy_at_once(struct mesh_link *link, const struct mesh_plan *plan);

/* Makes a lane that uses slot `slot` of the peer's access guard. If it `posts`, it copies during
 * submission. The caller sets its `queues` and `by_caller`. */
struct mesh_lane *mesh_shm_copy_lane(unsigned slot, bool posts);
