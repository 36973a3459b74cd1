/* The structures of the objects that several files of meshrdma._core use. module.c creates the
 * types. Their Python signatures are in meshrdma/_core.pyi. */
#pragma once

#include "python/api.h"

#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

typedef struct {
    PyObject ob_base;
    struct mesh_context *context;
    PyObject *locals;      /* {name: LocalRegion}; see region_names.h */
    uint64_t named_bytes;  /* the total length of those regions */
    PyObject *remotes;     /* {alias: {name: RemoteRegion}}, kept by the agent */
    PyObject *completions; /* the Python object that runs callbacks and implements `await` */
    /* The key of these three maps is the address of a `struct mesh_transfer`. */
    struct mesh_map orphans; /* the `keepalive` of each transfer that was dropped while under way */
    struct mesh_map with_listeners; /* a reference to each Transfer that has listeners */
    struct mesh_map joined_futures; /* each future that is a part of a join, without a reference */
    bool is_closing; /* The engine finishes what it has, and takes no more from the program. */
} EngineObject;

typedef struct {
    PyObject ob_base;
    struct mesh_context *context;
    struct mesh_region *region;
    bool is_retired;
    PyObject *name;   /* a plain str, whose hash and comparison run no Python code */
    PyObject *tensor; /* a weak reference to the torch tensor that was registered, or null */
} LocalRegionObject;

typedef struct {
    PyObject ob_base;
    struct mesh_remote *remote;
    PyObject *peer; /* the Peer, which keeps `remote->peer` alive */
    PyObject *alias, *description;
    PyObject *weak_references;
} RemoteRegionObject;

enum transfer_role {
    ROLE_MOVE,    /* It reads, writes or sends an active message. */
    ROLE_RECEIVE, /* It receives an active message into a buffer, or a FIN. */
    /* It receives a notification or immediate, which exists only as its result. */
    ROLE_RECEIVE_RESULT,
    ROLE_FUTURE,         /* The agent's Python code finishes it. */
    ROLE_RECEIVE_FUTURE, /* It is a future for a `recv`, which may have to fetch an RTS. */
    ROLE_JOIN,
};

typedef struct {
    PyObject ob_base;
    EngineObject *engine;
    struct mesh_transfer *transfer; /* null if there was nothing to do */
    enum transfer_role role;
    bool is_seen;         /* The program knows that it is done. */
    bool uses_memory;     /* A future may touch its caller's tensors until it is done. */
    bool has_futures;     /* for a join: The event loop finishes some of its parts. */
    bool is_acknowledged; /* for a join: The program knows of its parts' errors. */
    uint8_t depth;   /* for a join: 1, or one more than that of the deepest join among its parts */
    uint64_t nbytes; /* the value of Transfer.nbytes, except in a receive */
    /* Each of these may be null. */
    PyObject *parts;     /* for a join: a tuple of Transfers */
    PyObject *keepalive; /* what keeps its local memory alive until it is done */
    PyObject *result;    /* what `wait` returns */
    PyObject *failure;   /* for a future: called to make its exception */
    PyObject *canceller; /* for a future: called by `cancel`, until it is done */
    PyObject *undoer;    /* for a receive future, until it is seen; see undo_fetch */
    /* Whom it is with: a Peer, or an alias if the run is not known, or for a join a set of those.
     */
    PyObject *recipient;
    PyObject *listeners; /* a list, while the transfer is in the engine's `with_listeners` */
} TransferObject;

extern PyTypeObject *engine_type, *local_region_type, *remote_region_type, *peer_type, *link_type,
    *transfer_type, *arena_buffer_type, *hold_type, *lease_type, *tls_type;

static inline bool is_future(TransferObject *self)
{
    return self->role == ROLE_FUTURE || self->role == ROLE_RECEIVE_FUTURE;
}

static inline bool needs_event_loop(TransferObject *self)
{
    return is_future(self) || (self->role == ROLE_JOIN && self->has_futures);
}

static inline bool is_done(TransferObject *self)
{
    return !self->transfer || mesh_transfer_is_done(self->transfer);
}

static inline bool is_receive(TransferObject *self)
{
    return self->role == ROLE_RECEIVE || self->role == ROLE_RECEIVE_RESULT;
}
