/* The steps that every way of submitting a transfer shares. A submission begins, fills the
 * transfer's plan, and finishes. */
#pragma once

#include "python/types.h"

/* NOT_PLAIN means that Python must convert the arguments first. REFUSED leaves an error in the
 * submission, and RAISED leaves a Python exception. */
enum outcome { PLANNED, NOT_PLAIN, REFUSED, RAISED };

struct submission {
    EngineObject *engine;
    struct mesh_transfer *transfer;
    struct mesh_peer *peer;
    PyObject *recipient; /* borrowed; the Peer of `peer`, or else its alias, or null */
    PyObject *stream;
    /* Borrowed references to the handles of the plan's pairs, if it has any. */
    struct handles {
        PyObject *local, *remote;
    } *handles, first_handles;
    size_t handle_count, handle_capacity;
    bool has_tensors; /* Some local handle has a torch tensor. */
    /* It is part of a future, which reports its failure, so a closing engine takes it. */
    bool is_internal;
    struct mesh_error error;
};

/* Every way of submitting ends with these arguments, each of which may be None. */
enum { OPTION_AM, OPTION_STREAM, OPTION_DEADLINE, OPTION_LEASE, OPTION_COUNT };

/* Converts the tuple (kind, number, size, payload). Returns null with an exception set. */
struct mesh_am *am_from(PyObject *tuple);

/* `options` may be null. On failure an exception is set, and finish_submission must not be called.
 */
bool begin_submission(struct submission *work, EngineObject *engine, enum mesh_op op, size_t pieces,
                      size_t pairs, PyObject *const *options);
/* Returns the Transfer, None for NOT_PLAIN, or null with an exception set. */
PyObject *finish_submission(struct submission *work, enum outcome outcome);

/* Checks that the handle belongs to this engine, and to the same peer as the earlier handles. */
enum outcome select_remote(struct submission *work, PyObject *handle, struct mesh_remote **remote);

/* Succeeds only on a flat, aligned array of int64, and sets no exception. */
bool view_integers(PyObject *array, Py_buffer *view);

static inline enum mesh_op op_from(PyObject *number)
{
    return PyLong_AsLong(number) == MESH_READ ? MESH_READ : MESH_WRITE;
}
