/* Chooses for each transfer among the ways that shm.h lists. */
#pragma once

#include "transports/shm/link.h"

/* The `route` operation of `struct mesh_transport`. */
int mesh_shm_route(struct mesh_link *link, const struct mesh_plan *plan);
