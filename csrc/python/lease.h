/* The Lease type, which meshrdma.Lease wraps, and the text form of a lease's id. */
#pragma once

#include "python/types.h"

extern PyType_Spec lease_spec;

PyObject *engine_lend(EngineObject *self, PyObject *arguments);
PyObject *engine_lease_count(EngineObject *self, PyObject *unused);
/* Returns false with an exception set. */
bool lease_id_from(PyObject *text, struct mesh_lease_id *id);
