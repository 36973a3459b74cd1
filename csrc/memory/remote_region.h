/* A region of a peer, which that peer has given us access to. It outlives links, and each new link
 * unpacks its rkey again. link/remotes.h has the functions that manage it. */
#pragma once

#include "memory/elements.h"

struct mesh_peer;

/* An unpacked rkey says how one link reaches the region: by NIC keys, an address or a mapping.
 * Transports extend this structure. */
struct mesh_rkey {
    void (*release)(struct mesh_rkey *rkey);
    bool needs_remap_check; /* See link/remap_check.h. */
};

struct mesh_remote {
    struct mesh_peer *peer;
    const char *peer_alias; /* owned by the peer; for error messages */
    uint64_t id, length;
    unsigned access;
    char *name;
    /* These three are set before the first rkey is unpacked. */
    bool is_on_gpu;
    uint64_t address;               /* in the peer's address space */
    struct mesh_elements *elements; /* null unless it has gaps */
    /* It has an rkey and is not revoked, so its name still means this region. */
    atomic_bool is_current;

    /* The peer's lock guards these. A lane with a slice in flight may read `rkey` without the
     * lock. */
    struct mesh_rkey *rkey;
    unsigned refs;          /* one for each Python handle, and one for the peer's table */
    unsigned users;         /* unfinished transfers */
    bool needs_remap_check; /* One of its rkeys has needed it. */
    bool revoked;
    bool release_due; /* The owner is waiting for our RELEASED frame. */
};
