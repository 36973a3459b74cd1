/* What the ways of submitting a transfer share. */
#pragma once

#include "python/types.h"

enum outcome { PLANNED, NOT_PLAIN, REFUSED, RAISED };

struct submission {
    EngineObject *engine;
    struct mesh_transfer *transfer;
    struct mesh_peer *peer;
    PyObject *stream;
    /* The handles of the plan's pairs, if it has any. They are borrowed. */
    struct handles {
        PyObject *local, *remote;
    } *handles, first_handles;
    size_t handle_count, handle_capacity;
    bool has_tensors; /* some local handle has a torch tensor */
    bool is_internal; /* part of a promise, which answers for it, so a closing engine takes it */
    struct mesh_error error;
};

/* Every way of submitting ends with these arguments, each of which may be None. */
enum { OPTION_AM, OPTION_STREAM, OPTION_DEADLINE, OPTION_COUNT };

/* `options` may be null. A letter is (kind, number, size, payload). On failure an exception is set,
 * and no `finish_submission` is due. */
bool begin_submission(struct submission *work, EngineObject *engine, enum mesh_op op, size_t pieces,
                      size_t pairs, PyObject *const *options);
/* Returns the Transfer, None for NOT_PLAIN, or null with an exception set. */
PyObject *finish_submission(struct submission *work, enum outcome outcome);

/* Checks that the handle is this engine's, and of the same run as the others. */
enum outcome select_remote(struct submission *work, PyObject *handle, struct mesh_remote **remote);

/* Succeeds only on a flat, aligned array of int64, and sets no exception. */
bool view_integers(PyObject *array, Py_buffer *view);

static inline enum mesh_op op_from(PyObject *number)
{
    return PyLong_AsLong(number) == MESH_READ ? MESH_READ : MESH_WRITE;
}
