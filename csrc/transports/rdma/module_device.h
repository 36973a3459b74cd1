/* The Device type of meshrdma._transports._rdma. It reports what a device says of itself, and the
 * agent's Python code chooses among the ports and GIDs. */
#pragma once

#include "python/api.h"

#include "transports/rdma/device.h"

extern const struct mesh_python_api *api;
extern PyType_Spec device_spec;
extern PyTypeObject *device_type;

/* Raises, and returns null, if the device has been closed. */
struct mesh_rdma_device *device_of(OwnerObject *self);
PyObject *list_devices(PyObject *module, PyObject *unused);
