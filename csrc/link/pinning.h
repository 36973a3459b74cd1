/* The threads that are registering memory with a NIC at this moment.
 *
 * That can take minutes for a large tensor, and cannot be interrupted. Whoever would otherwise take
 * the delay for a frozen peer asks here. */
#pragma once

#include "base/list.h"
#include "plan/plan.h"

struct mesh_context;
struct mesh_peer;

struct mesh_pinnings {
    pthread_mutex_t lock; /* a leaf lock */
    struct mesh_list all;
};

/* It lives on the pinning thread's stack, and has either a region or a plan. */
struct mesh_pinning {
    struct mesh_list node;
    struct mesh_peer *peer;
    const struct mesh_region *region;
    /* Its transfer has no slice, and is checked for revoked regions before it gets one. */
    const struct mesh_plan *plan;
};

/* The caller of these two must hold no lock. */
void mesh_pinning_begin(struct mesh_pinning *pinning);
void mesh_pinning_end(struct mesh_pinning *pinning);

bool mesh_pinning_is_for(const struct mesh_peer *peer);
bool mesh_pinning_holds(struct mesh_context *context, const struct mesh_region *region);
/* Returns how many of the remote region's users are only pinning their own memory. */
unsigned mesh_pinning_count_users(const struct mesh_remote *remote);
