/* The interface of a transport: these operations for a link, and those of lane.h for its lanes. A
 * transport embeds `struct mesh_link` and `struct mesh_lane` at the start of its own structures.
 * docs/writing-a-transport.md is the guide. */
#pragma once

#include "plan/plan.h"

struct mesh_link;

struct mesh_transport {
    /* Picks the peer's queue for a transfer, and so the lanes that carry it. Runs under the peer's
     * lock. */
    int (*route)(struct mesh_link *link, const struct mesh_plan *plan);

    /* Optional: moves a tiny plan of host memory without a queue or a lane. Runs under the peer's
     * lock, with no slice in flight on the link. If it returns false, nothing has moved and the
     * transfer is queued. */
    bool (*move_at_once)(struct mesh_link *link, const struct mesh_plan *plan);

    /* Optional: names the path that device memory takes in that queue. Null means "staged". */
    const char *(*gpu_path)(struct mesh_link *link, const struct mesh_plan *plan, int queue);

    /* Optional: `register_memory` makes a region accessible to the peer. `prepare` makes a plan's
     * memory usable by this link's lanes. Both may take long, and run without locks, so `prepare`
     * must take the peer's lock to read an rkey, which may be gone. `is_ready` runs under the
     * peer's lock, and says whether `prepare` can be skipped. */
    bool (*register_memory)(struct mesh_link *link, struct mesh_region *region,
                            struct mesh_error *error);
    bool (*prepare)(struct mesh_link *link, const struct mesh_plan *plan, struct mesh_error *error);
    bool (*is_ready)(struct mesh_link *link, const struct mesh_plan *plan);

    /* Optional: whether a plan that has been prepared still needs lanes for staging, which this
     * link lacks. The link is then replaced by one that has them. Runs under the peer's lock. */
    bool (*needs_staging)(struct mesh_link *link, const struct mesh_plan *plan);

    /* Optional: `pack_rkey` describes a registered region, in memory that the caller frees. The
     * other end's `unpack_rkey` reads those bytes, and must check them. */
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
