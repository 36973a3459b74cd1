/* The extension module meshrdma._transports._rdma, which is the only part of the package that is
 * linked to libibverbs. */
#include "transports/rdma/module_device.h"

#include <stdio.h>
#include <string.h>

#include "transports/rdma/affinity.h"
#include "transports/rdma/pipe.h"
#include "transports/rdma/rdma.h"

/* A QueuePair has no `close`. A thread that is inside a method holds a reference to the object, so
 * its queue pair cannot be closed under that thread. */
static PyTypeObject *queue_pair_type;

static PyObject *queue_pair_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    OwnerObject *owner;
    struct mesh_rdma_path path;
    if (!PyArg_ParseTuple(arguments, "O!bb(bbbb)", device_type, &owner, &path.port, &path.gid_index,
                          &path.service_level, &path.traffic_class, &path.pkey_index,
                          &path.ack_timeout) ||
        !device_of(owner))
        return NULL;
    struct mesh_error error;
    struct mesh_rdma_device *device = mesh_rdma_device_ref(owner->resource);
    struct mesh_rdma_queue_pair *pair;
    MESH_WITHOUT_GIL(pair = mesh_rdma_queue_pair_open(device, path, &error));
    mesh_rdma_device_unref(device);
    return pair ? mesh_python_own(type, pair, (mesh_python_release)mesh_rdma_queue_pair_close)
                : api->raise(&error);
}

static struct mesh_rdma_queue_pair *pair_of(OwnerObject *self)
{
    if (!self->resource)
        PyErr_SetString(PyExc_ValueError, "the queue pair belongs to a link");
    return self->resource;
}

/* The same, but the caller becomes the owner. */
static struct mesh_rdma_queue_pair *take_pair(OwnerObject *self)
{
    struct mesh_rdma_queue_pair *pair = pair_of(self);
    self->resource = NULL;
    return pair;
}

static PyObject *queue_pair_endpoint(OwnerObject *self, PyObject *unused)
{
    struct mesh_rdma_queue_pair *pair = pair_of(self);
    return pair ? PyBytes_FromStringAndSize((char *)&pair->here, sizeof pair->here) : NULL;
}

static PyObject *queue_pair_connect(OwnerObject *self, PyObject *arguments)
{
    PyObject *endpoint;
    if (!PyArg_ParseTuple(arguments, "S", &endpoint) || !pair_of(self))
        return NULL;
    struct mesh_rdma_endpoint there;
    struct mesh_error error;
    bool connected;
    if (PyBytes_Size(endpoint) == sizeof there) {
        memcpy(&there, PyBytes_AsString(endpoint), sizeof there);
        MESH_WITHOUT_GIL(connected = mesh_rdma_queue_pair_connect(self->resource, &there, &error));
    } else {
        connected =
            mesh_fail(&error, MESH_TRANSPORT_UNAVAILABLE, "the peer's endpoint is malformed");
    }
    return connected ? Py_NewRef(Py_None) : api->raise(&error);
}

static PyObject *queue_pair_probe(OwnerObject *self, PyObject *arguments)
{
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !pair_of(self))
        return NULL;
    struct mesh_error error;
    bool answered;
    MESH_WITHOUT_GIL(answered = mesh_rdma_queue_pair_probe(
                         self->resource, (uint64_t)(seconds * MESH_SECOND), &error));
    return answered ? Py_NewRef(Py_None) : api->raise(&error);
}

static bool add_lane(struct mesh_link *link, PyObject *description)
{
    OwnerObject *owner;
    int numa_node;
    const char *remote_name;
    if (!PyArg_ParseTuple(description, "O!is", queue_pair_type, &owner, &numa_node, &remote_name))
        return false;
    struct mesh_rdma_queue_pair *pair = take_pair(owner);
    struct mesh_error error;
    return pair &&
           (mesh_rdma_link_add(link, pair, numa_node, remote_name, &error) || api->raise(&error));
}

static bool add_pipe(struct mesh_link *link, OwnerObject *owner, bool is_client,
                     uint32_t message_bytes)
{
    struct mesh_rdma_queue_pair *pair = take_pair(owner);
    struct mesh_error error;
    return pair && (mesh_rdma_link_add_pipe(link, pair, is_client, message_bytes, &error) ||
                    api->raise(&error));
}

/* A converter for PyArg_ParseTuple, from bytes with one number for each rail. */
static int closeness_from(PyObject *bytes, void *result)
{
    struct mesh_rdma_closeness *closeness = memset(result, 0, sizeof *closeness);
    char *numbers;
    Py_ssize_t count;
    if (PyBytes_AsStringAndSize(bytes, &numbers, &count))
        return false;
    memcpy(closeness->of_rail, numbers, MESH_MIN((size_t)count, sizeof closeness->of_rail));
    return true;
}

/* The link must come from open_link, and must not have been started. */
static PyObject *describe_gpus(PyObject *module, PyObject *arguments)
{
    PyObject *wrapped, *gpus;
    int uses_gpudirect;
    unsigned near_peer;
    struct mesh_rdma_link *link;
    if (!PyArg_ParseTuple(arguments, "OpIO!", &wrapped, &uses_gpudirect, &near_peer, &PyList_Type,
                          &gpus) ||
        !(link = (struct mesh_rdma_link *)api->link_of(wrapped)))
        return NULL;
    link->is_gpudirect_off = !uses_gpudirect;
    link->rails_near_peer_gpus = near_peer;
    link->gpu_count = (unsigned)MESH_MIN(PyList_Size(gpus), MESH_MAX_GPUS);
    for (unsigned i = 0; i < link->gpu_count; i++) {
        struct mesh_rdma_gpu *gpu = &link->gpus[i];
        const char *bus_id;
        if (!PyArg_ParseTuple(PyList_GetItem(gpus, i), "sO&", &bus_id, closeness_from,
                              &gpu->closeness))
            return NULL;
        snprintf(gpu->bus_id, sizeof gpu->bus_id, "%s", bus_id);
    }
    Py_RETURN_NONE;
}

/* The next two let the choice of rails be tested without a NIC. */
static PyObject *offer_rails(PyObject *module, PyObject *arguments)
{
    uint16_t usable, for_writes;
    struct mesh_rdma_closeness owner;
    if (!PyArg_ParseTuple(arguments, "HHO&", &usable, &for_writes, closeness_from, &owner))
        return NULL;
    return PyLong_FromUnsignedLong(mesh_rdma_offer_rails(usable, for_writes, &owner));
}

static PyObject *choose_rails(PyObject *module, PyObject *arguments)
{
    uint16_t usable, cross;
    struct mesh_rdma_closeness source, destination;
    if (!PyArg_ParseTuple(arguments, "HHO&O&", &usable, &cross, closeness_from, &source,
                          closeness_from, &destination))
        return NULL;
    return PyLong_FromUnsignedLong(mesh_rdma_choose_rails(usable, cross, &source, &destination));
}

static PyObject *open_link(PyObject *module, PyObject *arguments)
{
    PyObject *owner, *lanes;
    OwnerObject *client, *server = NULL;
    struct mesh_peer *peer;
    unsigned message_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "OO!|IO!O!", &owner, &PyList_Type, &lanes, &message_bytes,
                          queue_pair_type, &client, queue_pair_type, &server) ||
        !(peer = api->peer_of(owner)))
        return NULL;
    struct mesh_link *link = mesh_rdma_link_new(peer);
    PyObject *result = api->wrap_link(link);
    for (Py_ssize_t i = 0; result && i < PyList_Size(lanes); i++)
        if (!add_lane(link, PyList_GetItem(lanes, i)))
            Py_CLEAR(result);
    if (result && server &&
        !(add_pipe(link, client, true, message_bytes) &&
          add_pipe(link, server, false, message_bytes)))
        Py_CLEAR(result);
    return result;
}

static PyObject *pipe_message_bytes(PyObject *module, PyObject *unused)
{
    return PyLong_FromUnsignedLong(mesh_rdma_pipe_message_bytes());
}

static PyMethodDef queue_pair_methods[] = {
    MESH_METHOD("endpoint", queue_pair_endpoint, METH_NOARGS),
    MESH_METHOD("connect", queue_pair_connect, METH_VARARGS),
    MESH_METHOD("probe", queue_pair_probe, METH_VARARGS),
    {0},
};

static PyType_Slot queue_pair_slots[] = {
    {Py_tp_new, queue_pair_new},
    {Py_tp_dealloc, mesh_python_owner_dealloc},
    {Py_tp_methods, queue_pair_methods},
    {0},
};

static PyType_Spec queue_pair_spec = {"meshrdma._transports._rdma.QueuePair", sizeof(OwnerObject),
                                      0, Py_TPFLAGS_DEFAULT, queue_pair_slots};

PyMODINIT_FUNC PyInit__rdma(void)
{
    static PyMethodDef functions[] = {
        MESH_METHOD("list_devices", list_devices, METH_NOARGS),
        MESH_METHOD("pipe_message_bytes", pipe_message_bytes, METH_NOARGS),
        MESH_METHOD("describe_gpus", describe_gpus, METH_VARARGS),
        MESH_METHOD("offer_rails", offer_rails, METH_VARARGS),
        MESH_METHOD("choose_rails", choose_rails, METH_VARARGS),
        MESH_METHOD("open_link", open_link, METH_VARARGS),
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "meshrdma._transports._rdma",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = (api = mesh_python_import_api()) ? PyModule_Create(&definition) : NULL;
    if (module &&
        (!mesh_python_add_type(module, &device_spec, &device_type) ||
         !mesh_python_add_type(module, &queue_pair_spec, &queue_pair_type) ||
         PyModule_AddIntConstant(module, "MAX_RAILS", MESH_RDMA_MAX_RAILS) ||
         PyModule_AddIntConstant(module, "MAX_LANES", MESH_MAX_LANES - 2 /* less the two pipes */)))
        Py_CLEAR(module);
    return module;
}
