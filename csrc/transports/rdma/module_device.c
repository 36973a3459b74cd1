#include "transports/rdma/module_device.h"

#include "transports/rdma/queue_pair.h"

const struct mesh_python_api *api;
PyTypeObject *device_type;

PyObject *list_devices(PyObject *module, PyObject *unused)
{
    int count;
    struct ibv_device **devices = mesh_rdma_list_devices(&count);
    PyObject *found = PyList_New(0);
    for (int i = 0; found && i < count; i++)
        mesh_python_append(
            &found, Py_BuildValue("sN", ibv_get_device_name(devices[i]),
                                  PyBool_FromLong(devices[i]->transport_type == IBV_TRANSPORT_IB)));
    if (devices)
        ibv_free_device_list(devices);
    return found;
}

static PyObject *device_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    const char *name;
    unsigned pins;
    if (!PyArg_ParseTuple(arguments, "sI", &name, &pins))
        return NULL;
    struct mesh_error error;
    struct mesh_rdma_device *device;
    MESH_WITHOUT_GIL(device = mesh_rdma_device_open(name, (enum mesh_rdma_pins)pins, &error));
    return device ? mesh_python_own(type, device, (mesh_python_release)mesh_rdma_device_unref)
                  : api->raise(&error);
}

struct mesh_rdma_device *device_of(OwnerObject *self)
{
    static const struct mesh_error closed = {MESH_TRANSPORT_UNAVAILABLE,
                                             "the RDMA device has been closed"};
    if (!self->resource)
        api->raise(&closed);
    return self->resource;
}

static PyObject *raise_call(struct mesh_rdma_device *device, const char *call, int code)
{
    struct mesh_error error;
    mesh_rdma_fail(&error, device, call, code);
    return api->raise(&error);
}

static PyObject *describe_gids(struct mesh_rdma_device *device, uint8_t port, int table_length)
{
    PyObject *gids = PyList_New(0);
    /* An address vector holds the index in one byte. */
    for (int index = 0; gids && index < MESH_MIN(table_length, UINT8_MAX + 1); index++) {
        struct ibv_gid_entry entry;
        int code = ibv_query_gid_ex(device->context, port, (uint32_t)index, &entry, 0);
        if (code == ENODATA || code == EINVAL)
            continue; /* This is a hole in the table, or another network namespace's entry. */
        mesh_python_append(&gids,
                           code ? raise_call(device, "ibv_query_gid_ex", code)
                                : Py_BuildValue("iNII", index,
                                                PyBytes_FromStringAndSize((char *)entry.gid.raw,
                                                                          sizeof entry.gid.raw),
                                                entry.gid_type, entry.ndev_ifindex));
    }
    return gids;
}

static PyObject *describe_port(struct mesh_rdma_device *device, uint8_t number)
{
    struct ibv_port_attr port;
    int code = ibv_query_port(device->context, number, &port);
    if (code)
        return raise_call(device, "ibv_query_port", code);
    return Py_BuildValue(
        "iiNiiN", number, port.state, PyBool_FromLong(port.link_layer == IBV_LINK_LAYER_ETHERNET),
        128 << port.active_mtu, port.lid, describe_gids(device, number, port.gid_tbl_len));
}

static PyObject *device_ports(OwnerObject *self, PyObject *unused)
{
    struct mesh_rdma_device *device = device_of(self);
    PyObject *ports = device ? PyList_New(0) : NULL;
    for (int number = 1; ports && number <= device->limits.phys_port_cnt; number++)
        mesh_python_append(&ports, describe_port(device, (uint8_t)number));
    return ports;
}

static PyObject *device_fileno(OwnerObject *self, PyObject *unused)
{
    struct mesh_rdma_device *device = device_of(self);
    return device ? PyLong_FromLong(device->context->async_fd) : NULL;
}

static PyObject *device_take_events(OwnerObject *self, PyObject *unused)
{
    struct mesh_rdma_device *device = device_of(self);
    PyObject *names = device ? PyList_New(0) : NULL;
    struct ibv_async_event event;
    while (names && !ibv_get_async_event(device->context, &event)) {
        mesh_rdma_queue_pair_note_event(&event);
        ibv_ack_async_event(&event); /* An unacknowledged event would block destruction. */
        mesh_python_append(&names, PyUnicode_FromString(ibv_event_type_str(event.event_type)));
    }
    if (names && errno != EAGAIN && errno != EINTR && !PyList_Size(names)) {
        raise_call(device, "ibv_get_async_event", errno);
        Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    MESH_METHOD("ports", device_ports, METH_NOARGS),
    MESH_METHOD("fileno", device_fileno, METH_NOARGS),
    MESH_METHOD("take_events", device_take_events, METH_NOARGS),
    MESH_METHOD("close", mesh_python_owner_close, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, device_new},
    {Py_tp_dealloc, mesh_python_owner_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec device_spec = {"meshrdma._transports._rdma.Device", sizeof(OwnerObject), 0,
                           Py_TPFLAGS_DEFAULT, slots};
