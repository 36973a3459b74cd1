/* A peer's region, as granted to us. It outlives links: each new link binds it afresh. */
#pragma once

#include "memory/elements.h"

struct mesh_peer;

/* How one link reaches the region: keys, an address, a mapping. Transports extend it. */
struct mesh_rkey {
    void (*release)(struct mesh_rkey *rkey);
};

struct mesh_remote {
    struct mesh_peer *peer;
    const char *peer_alias; /* owned by the peer; for error messages */
    uint64_t id, length;
    unsigned access;
    char *name;
    /* These three are set before it is first bound. */
    bool is_on_gpu;
    uint64_t address;               /* in the peer */
    struct mesh_elements *elements; /* null unless it has gaps */
    atomic_bool is_current;         /* bound and not revoked, so its name still means this region */

    /* Guarded by the peer's lock. A lane with a slice in flight may read `binding` without it. */
    struct mesh_rkey *rkey;
    unsigned refs;  /* the handle, and the peer's table */
    unsigned users; /* unfinished transfers */
    bool revoked;
    bool release_due; /* the owner is waiting to hear that we have let go */
};
