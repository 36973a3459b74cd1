/* The objects of meshrdma._core. Their Python signatures are in meshrdma/_core.pyi. */
#pragma once

#include "python/api.h"

#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

typedef struct {
    PyObject ob_base;
    struct mesh_context *context;
    PyObject *locals;      /* {name: LocalRegion}, kept by the agent */
    PyObject *remotes;     /* {alias: {name: RemoteRegion}}, likewise */
    PyObject *completions; /* runs callbacks and awaits for transfers */
    /* These two go by the address of the `struct mesh_transfer`. */
    struct mesh_map orphans;        /* the keepers of transfers that were dropped under way */
    struct mesh_map with_listeners; /* the transfers that have listeners */
    bool is_closing; /* it finishes what it has, and takes no more from the program */
} EngineObject;

typedef struct {
    PyObject ob_base;
    struct mesh_context *context;
    struct mesh_region *region;
    bool is_retired;
    PyObject *tensor; /* a weak reference to the torch tensor that was registered, or null */
} LocalRegionObject;

typedef struct {
    PyObject ob_base;
    struct mesh_remote *remote; /* with a reference to its peer */
    PyObject *alias, *description;
    PyObject *weak_references;
} RemoteRegionObject;

enum transfer_role {
    ROLE_MOVE,           /* bytes, or a letter, to or from a peer */
    ROLE_RECEIVE,        /* a letter */
    ROLE_RECEIVE_RESULT, /* a letter that would be lost if nobody looked at the result */
    ROLE_FUTURE,         /* whatever the agent finishes it with */
    ROLE_RECEIVE_FUTURE, /* a promise of a message */
};

typedef struct {
    PyObject ob_base;
    EngineObject *engine;
    struct mesh_transfer *transfer; /* null if there was nothing to do */
    enum transfer_role role;
    bool is_seen;     /* somebody knows that it is done */
    bool uses_memory; /* of a promise: until it is done, it may touch its caller's tensors */
    /* Each may be null. */
    PyObject *keepalive; /* of its local memory, until it is done */
    PyObject *result;    /* what `wait` returns */
    PyObject *failure;   /* a promise's: called to make its exception */
    PyObject *canceller; /* a promise's: called by `cancel`, until it is done */
    PyObject *undoer;    /* a fetch's, until it is seen: see `undo_fetch` */
    PyObject *recipient; /* a promise's: the alias that it delivers to */
    PyObject *listeners; /* a list, while the engine's `listened` has it */
} TransferObject;

extern PyTypeObject *engine_type, *local_region_type, *remote_region_type, *peer_type, *link_type,
    *transfer_type, *arena_buffer_type, *hold_type;

static inline bool is_future(TransferObject *self)
{
    return self->role == ROLE_FUTURE || self->role == ROLE_RECEIVE_FUTURE;
}

static inline bool is_done(TransferObject *self)
{
    return !self->transfer || mesh_transfer_is_done(self->transfer);
}

static inline bool is_receive(TransferObject *self)
{
    return self->role == ROLE_RECEIVE || self->role == ROLE_RECEIVE_RESULT;
}
