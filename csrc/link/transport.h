/* All that a transport implements: these operations for a link, and those of lane.h for its lanes.
 * It embeds `struct mesh_link` and `struct mesh_lane` at the start of its own structures. */
#pragma once

#include "plan/plan.h"

struct mesh_link;

struct mesh_transport {
    /* Picks the queue for a transfer, and so the lanes. Runs under the peer's lock. */
    int (*route)(struct mesh_link *link, const struct mesh_plan *plan);

    /* Optional: moves a tiny plan of host memory without a queue or a lane. Runs under the peer's
     * lock, with no slice in flight on the link. False: nothing has moved, and it is queued. */
    bool (*move_at_once)(struct mesh_link *link, const struct mesh_plan *plan);

    /* Optional: names the way that device memory takes in that queue. Null: it is staged. */
    const char *(*gpu_path)(struct mesh_link *link, const struct mesh_plan *plan, int queue);

    /* Optional: `pin` readies a region for the peer, and `prepare`, which goes with `is_ready`, a
     * plan's memory for this link's lanes. Both may take long. */
    bool (*register_memory)(struct mesh_link *link, struct mesh_region *region,
                            struct mesh_error *error);
    bool (*prepare)(struct mesh_link *link, const struct mesh_plan *plan, struct mesh_error *error);
    bool (*is_ready)(struct mesh_link *link, const struct mesh_plan *plan);

    /* Optional: `grant` describes a pinned region, in memory that the caller frees, and the other
     * end's `bind` reads that. */
    void *(*pack_rkey)(struct mesh_link *link, struct mesh_region *region, size_t *length);
    struct mesh_rkey *(*unpack_rkey)(struct mesh_link *link, const struct mesh_remote *remote,
                                     const void *packed, size_t length, struct mesh_error *error);

    /* Optional: ends the peer's access. Runs once, after the lanes have been closed. */
    void (*close)(struct mesh_link *link);
    /* Optional: whether a closed link's peer has stopped touching our memory. */
    bool (*is_quiesced)(struct mesh_link *link);
    /* Optional: releases what `is_quiesced` needed. */
    void (*destroy)(struct mesh_link *link);
};
