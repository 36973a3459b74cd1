/* A peer's region, as granted to us. It outlives links: each new link binds it afresh. */
#pragma once

#include "memory/elements.h"

struct mesh_link;
struct mesh_peer;

/* How one link reaches the region: keys, an address, a mapping. Transports extend it. */
struct mesh_binding {
    void (*release)(struct mesh_binding *binding);
};

struct mesh_remote {
    struct mesh_peer *peer;
    uint64_t id, length;
    unsigned access;
    char *name;
    /* These three are set before it is first bound. */
    bool is_on_gpu;
    uint64_t address;               /* in the peer */
    struct mesh_elements *elements; /* null unless it has gaps */
    atomic_bool is_current;         /* bound and not revoked, so its name still means this region */

    /* Guarded by the peer's lock. A lane with a slice in flight may read `binding` without it. */
    struct mesh_binding *binding;
    unsigned refs;  /* the handle, and the peer's table */
    unsigned users; /* unfinished transfers */
    bool revoked;
    bool release_due; /* the owner is waiting to hear that we have let go */
};

/* Returns a reference for the handle, which must itself keep the peer alive. */
struct mesh_remote *mesh_remote_adopt(struct mesh_peer *peer, uint64_t id, const char *name,
                                      uint64_t length, unsigned access);
void mesh_remote_unref(struct mesh_remote *remote);

/* Binds it to `link` from what the owner's transport granted. Does nothing on a failed link. */
bool mesh_remote_bind(struct mesh_remote *remote, struct mesh_link *link, const void *grant,
                      size_t grant_length, struct mesh_error *error);

/* Fails the transfers that need the region, and tells the owner once they have drained.
 * The id stays known, as revoked, until it is forgotten: its grant may still be on the way up. */
void mesh_remote_revoke(struct mesh_link *link, uint64_t id);
void mesh_remote_forget(struct mesh_peer *peer, uint64_t id);

/* These need the peer's lock. */
void mesh_remote_leave(struct mesh_remote *remote);
void mesh_remotes_unbind(struct mesh_peer *peer);
void mesh_remotes_forget(struct mesh_peer *peer);
