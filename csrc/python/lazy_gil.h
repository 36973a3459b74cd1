/* Releases the GIL during a call into the engine, but only if the engine says that it will block.
 */
#pragma once

#include "python/api.h"

#include "engine/wait.h"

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
