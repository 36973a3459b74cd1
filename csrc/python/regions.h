/* The LocalRegion and RemoteRegion types, and the Engine methods that register and end regions. */
#pragma once

#include "python/types.h"

extern PyType_Spec local_region_spec, remote_region_spec;

PyObject *engine_add_region(EngineObject *self, PyObject *arguments);
PyObject *engine_owns(EngineObject *self, PyObject *handle);
PyObject *engine_retire(EngineObject *self, PyObject *arguments);
/* Whether the region's torch tensor has another address now, or -1 with an exception set. This may
 * run Python code. */
int tensor_has_moved(LocalRegionObject *handle);
/* Reads the gaps from a region's description. Returns false, with an exception set, if the
 * description is malformed. */
bool elements_from(PyObject *description, uint64_t length, struct mesh_elements **elements);
