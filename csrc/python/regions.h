/* The LocalRegion and RemoteRegion types, and the Engine methods that register and end regions. */
#pragma once

#include "python/types.h"

extern PyType_Spec local_region_spec, remote_region_spec;

PyObject *engine_add_region(EngineObject *self, PyObject *arguments);
PyObject *engine_owns(EngineObject *self, PyObject *handle);
PyObject *engine_withdraw(EngineObject *self, PyObject *arguments);
PyObject *engine_retire(EngineObject *self, PyObject *arguments);
/* Whether its tensor has been given other memory; -1 with an exception set. May run Python code. */
int region_has_moved(LocalRegionObject *handle);
/* From a region's description. False, with an exception set, if that is malformed. */
bool elements_from(PyObject *description, uint64_t length, struct mesh_elements **elements);
