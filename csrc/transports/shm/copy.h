/* Lanes that copy to and from the peer's memory themselves, with no help from its threads. */
#pragma once

#include "transports/shm/link.h"

/* The `move_at_once` operation of `struct mesh_transport`. */
bool mesh_shm_copy_at_once(struct mesh_link *link, const struct mesh_plan *plan);

/* Makes a lane that uses slot `slot` of the peer's access guard. If it `posts`, it copies during
 * submission. The caller sets its `queues` and `by_caller`. */
struct mesh_lane *mesh_shm_copy_lane(unsigned slot, bool posts);
