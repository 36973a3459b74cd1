/* The objects of meshrdma._core. Their Python signatures are in meshrdma/_core.pyi. */
#pragma once

#include "python/api.h"

#include "cuda/event.h"
#include "engine/engine.h"
#include "link/link.h"
#include "link/peer.h"

typedef struct {
    PyObject ob_base;
    struct mesh_engine *engine;
    PyObject *locals;      /* {name: LocalRegion}, kept by the agent */
    PyObject *remotes;     /* {alias: {name: RemoteRegion}}, likewise */
    PyObject *completions; /* runs callbacks and awaits for transfers */
    /* These two go by the address of the `struct mesh_transfer`. */
    struct mesh_map orphans;  /* the keepers of transfers that were dropped under way */
    struct mesh_map listened; /* the transfers that have listeners */
    bool is_closing;          /* it finishes what it has, and takes no more from the program */
} EngineObject;

typedef struct {
    PyObject ob_base;
    struct mesh_engine *engine;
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
    MOVES,    /* bytes, or a letter, to or from a peer */
    RECEIVES, /* a letter */
    COLLECTS, /* a letter that would be lost if nobody looked at the result */
    PROMISES, /* whatever the agent finishes it with */
    FETCHES,  /* a promise of a message */
};

typedef struct {
    PyObject ob_base;
    EngineObject *engine;
    struct mesh_transfer *transfer; /* null if there was nothing to do */
    enum transfer_role role;
    bool is_seen;     /* somebody knows that it is done */
    bool uses_memory; /* of a promise: until it is done, it may touch its caller's tensors */
    /* Each may be null. */
    PyObject *keepers;   /* of its local memory, until it is done */
    PyObject *result;    /* what `wait` returns */
    PyObject *failure;   /* a promise's: called to make its exception */
    PyObject *canceller; /* a promise's: called by `cancel`, until it is done */
    PyObject *undoer;    /* a fetch's, until it is seen: see `undo_fetch` */
    PyObject *recipient; /* a promise's: the alias that it delivers to */
    PyObject *listeners; /* a list, while the engine's `listened` has it */
} TransferObject;

extern PyType_Spec engine_spec, local_region_spec, remote_region_spec, peer_spec, link_spec,
    transfer_spec, block_spec, hold_spec;
extern PyTypeObject *engine_type, *local_region_type, *remote_region_type, *peer_type, *link_type,
    *transfer_type, *block_type, *hold_type;

/* errors.c */
bool import_errors(void);
const char *error_class_name(enum mesh_status status);
PyObject *raise_error(const struct mesh_error *error);
PyObject *exception_from(const struct mesh_error *error);
bool error_from(PyObject *exception, struct mesh_error *error);
bool check_not_inherited(const struct mesh_engine *engine);
bool check_running(const struct mesh_engine *engine);

struct mesh_transfer *new_transfer(void); /* as mesh_transfer_new, but it needs the GIL */

/* These take over the reference that they are given. */
PyObject *wrap_peer(struct mesh_peer *peer, PyObject *alias);
PyObject *wrap_link(struct mesh_link *link);
TransferObject *wrap_transfer(EngineObject *engine, struct mesh_transfer *transfer);

struct mesh_peer *peer_of(PyObject *object);
struct mesh_link *link_of(PyObject *object);

/* regions.c */
PyObject *engine_add_region(EngineObject *self, PyObject *arguments);
PyObject *engine_owns(EngineObject *self, PyObject *handle);
PyObject *engine_withdraw(EngineObject *self, PyObject *arguments);
PyObject *engine_retire(EngineObject *self, PyObject *arguments);
/* Whether its tensor has been given other memory; -1 with an exception set. May run Python code. */
int region_has_moved(LocalRegionObject *handle);
/* From a region's description. False, with an exception set, if that is malformed. */
bool elements_from(PyObject *description, uint64_t length, struct mesh_elements **elements);

/* hold.c */
bool add_hold_functions(PyObject *module);

/* submit.c */
PyObject *engine_submit(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_submit_arrays(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);

/* views.c */
PyObject *find_extremes(PyObject *module, PyObject *array);
PyObject *engine_submit_views(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);

/* cuda.c */
bool add_cuda_functions(PyObject *module);
/* Of `stream`, or if that is None, of the current stream on each of `gpus`. */
bool mark_streams(PyObject *stream, uint32_t gpus, struct mesh_cuda_event **marks);

/* mail.c */
bool add_notification_type(PyObject *module);
PyObject *open_am(const struct mesh_am *am); /* as the result of its receiver */
PyObject *engine_post(EngineObject *self, PyObject *arguments);
PyObject *engine_receive(EngineObject *self, PyObject *arguments);
PyObject *engine_poll_notifications(EngineObject *self, PyObject *unused);
PyObject *engine_has_receivers(EngineObject *self, PyObject *arguments);
PyObject *engine_fail_receivers(EngineObject *self, PyObject *arguments);
PyObject *engine_unread(EngineObject *self, PyObject *unused);
PyObject *transfer_rts(TransferObject *self, void *unused);
PyObject *transfer_fetch_rts(TransferObject *self, PyObject *unused);
PyObject *transfer_end_claim(TransferObject *self, PyObject *gives_back);
PyObject *transfer_pass_claim(TransferObject *self, PyObject *unused);

/* transfer.c */
TransferObject *new_idle_transfer(EngineObject *engine, enum transfer_role role);
PyObject *engine_new_future(EngineObject *self, PyObject *arguments);

/* watching.c */
bool adopt_orphan(TransferObject *self); /* if true, it has taken over the `struct mesh_transfer` */
void let_go_of_receiver(struct mesh_transfer *receiver); /* of a message, once it is done */
void announce_done(EngineObject *engine, uint64_t cookie);
PyObject *transfer_listen(TransferObject *self, PyObject *listener);
PyObject *transfer_unlisten(TransferObject *self, PyObject *listener);

/* A caller that gives up the GIL only when told to. */
struct lazy_gil {
    struct mesh_caller caller;
    PyThreadState *saved;
};

static inline void lazy_gil_release(struct mesh_caller *caller)
{
    struct lazy_gil *gil = (struct lazy_gil *)caller;
    if (!gil->saved)
        gil->saved = PyEval_SaveThread();
}

static inline void lazy_gil_restore(struct lazy_gil *gil)
{
    if (gil->saved)
        PyEval_RestoreThread(gil->saved);
}

/* Far beyond any real wait, and far from overflowing. */
static inline uint64_t to_nanoseconds(double seconds)
{
    return seconds > 0 ? (uint64_t)(MESH_MIN(seconds, 1e9) * MESH_SECOND) : 0;
}

/* A converter for PyArg_ParseTuple, from None or a reading of time.monotonic(). */
static inline int to_deadline(PyObject *seconds, void *deadline)
{
    double value = seconds == Py_None ? 0 : PyFloat_AsDouble(seconds);
    *(uint64_t *)deadline = seconds == Py_None ? MESH_NEVER : to_nanoseconds(value);
    return value != -1 || !PyErr_Occurred();
}
