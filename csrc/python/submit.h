/* Engine.submit and Engine.submit_arrays, which build a plan straight from a caller's arguments.
 * They read only the plain forms, so that no Python code runs that could change the arguments
 * halfway. For anything else they return None. The agent then resolves or converts the arguments
 * and calls again, or explains what is wrong. */
#pragma once

#include "python/types.h"

/* `options` may be null. */
PyObject *submit_assignments(EngineObject *engine, enum mesh_op op, PyObject *alias,
                             PyObject *assignments, PyObject *const *options);
PyObject *engine_submit(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_submit_arrays(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);
