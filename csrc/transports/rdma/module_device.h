/* The objects of meshrdma._transports._rdma. */
#pragma once

#include "python/api.h"

#include "base/fork.h"
#include "transports/rdma/device.h"

/* Both hold null once closed, and leave the resources alone in a forked child. */
typedef struct {
    PyObject ob_base;
    struct mesh_rdma_device *device;
    unsigned fork_depth;
} DeviceObject;

extern const struct mesh_python_api *api;
extern PyType_Spec device_spec;
extern PyTypeObject *device_type;

struct mesh_rdma_device *device_of(DeviceObject *self); /* raises if it is closed */
PyObject *list_devices(PyObject *module, PyObject *unused);
