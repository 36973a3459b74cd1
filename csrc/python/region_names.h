/* Changes the engine's table of named regions.
 *
 * Each function runs no Python code between its first change and its last, so the GIL makes it
 * atomic, and no signal handler or finalizer sees it half done. A region that is withdrawn here is
 * added to the caller's set `ending` in the same step. */
#pragma once

#include "python/types.h"

PyObject *engine_name_regions(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_withdraw(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_named_bytes(EngineObject *self, PyObject *unused);
