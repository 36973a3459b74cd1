/* Engine.submit_views, which builds a plan from strided views that meshrdma/_tensors has checked.
 */
#pragma once

#include "python/types.h"

PyObject *find_extremes(PyObject *module, PyObject *array);
PyObject *engine_submit_views(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);
