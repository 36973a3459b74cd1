/* The entry point of meshrdma._core, and its few functions that belong to no type. */
#include "python/types.h"

#include <fcntl.h>

#include "base/mappings.h"
#include "python/arena_buffer.h"
#include "python/cuda.h"
#include "python/engine.h"
#include "python/errors.h"
#include "python/hold.h"
#include "python/link.h"
#include "python/messaging.h"
#include "python/peer.h"
#include "python/regions.h"
#include "python/transfer.h"
#include "python/views.h"

PyTypeObject *engine_type, *local_region_type, *remote_region_type, *peer_type, *link_type,
    *transfer_type, *arena_buffer_type, *hold_type;

static PyObject *usable_cores(PyObject *module, PyObject *unused)
{
    return PyLong_FromUnsignedLong(mesh_usable_cores());
}

static PyObject *probe_memory(PyObject *module, PyObject *arguments)
{
    unsigned long long address, length;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &length))
        return NULL;
    struct mesh_error error;
    bool writable;
    if (!mesh_memory_probe((void *)(uintptr_t)address, length, &writable, &error))
        return raise_error(&error);
    return PyBool_FromLong(writable);
}

static PyObject *buffer_address(PyObject *module, PyObject *exporter)
{
    Py_buffer view;
    if (PyObject_GetBuffer(exporter, &view, PyBUF_STRIDES))
        return NULL;
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

static PyObject *view_memory(PyObject *module, PyObject *arguments)
{
    unsigned long long address;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "Kn", &address, &length))
        return NULL;
    static char nothing;
    return PyMemoryView_FromMemory(length ? (char *)(uintptr_t)address : &nothing, length,
                                   PyBUF_WRITE);
}

static PyObject *punch_hole(PyObject *module, PyObject *arguments)
{
    int fd;
    long long offset, length;
    if (!PyArg_ParseTuple(arguments, "iLL", &fd, &offset, &length))
        return NULL;
    if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    MESH_METHOD("usable_cores", usable_cores, METH_NOARGS),
    MESH_METHOD("probe_memory", probe_memory, METH_VARARGS),
    MESH_METHOD("view_memory", view_memory, METH_VARARGS),
    MESH_METHOD("punch_hole", punch_hole, METH_VARARGS),
    MESH_METHOD("extremes", find_extremes, METH_O),
    MESH_METHOD("buffer_address", buffer_address, METH_O),
    {0},
};

static bool add_constants(PyObject *module)
{
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"READ", MESH_READ},
        {"WRITE", MESH_WRITE},
        {"EVENT_MESSAGE", MESH_EVENT_MESSAGE},
        {"EVENT_LINK_DOWN", MESH_EVENT_LINK_DOWN},
        {"EVENT_RELEASED", MESH_EVENT_RELEASED},
        {"EVENT_REVOKED", MESH_EVENT_REVOKED},
        {"EVENT_PARKED", MESH_EVENT_PARKED},
        {"EVENT_INBOX_FULL", MESH_EVENT_INBOX_FULL},
        {"EVENT_DONE", MESH_EVENT_DONE},
        {"NOTIFICATION", MESH_AM_NOTIFICATION},
        {"IMMEDIATE", MESH_AM_IMMEDIATE},
        {"MESSAGE", MESH_AM_MESSAGE},
        {"RNDV_FIN", MESH_AM_RNDV_FIN},
        {"RNDV_CANCEL", MESH_AM_RNDV_CANCEL},
        {"MAX_PAYLOAD", MESH_MAX_PAYLOAD},
        {"MAX_THREADS", MESH_MAX_PROGRESS_THREADS},
    };
    for (size_t i = 0; i < MESH_COUNT(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
            return false;
    return true;
}

static bool add_api(PyObject *module)
{
    static struct mesh_python_api api = {raise_error, peer_of, link_of, wrap_link};
    PyObject *capsule = PyCapsule_New(&api, MESH_API_CAPSULE, NULL);
    bool added = !PyModule_AddObjectRef(module, "_api", capsule);
    Py_XDECREF(capsule);
    return added;
}

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "meshrdma._core",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && import_errors() && add_constants(module) && add_api(module) &&
        !PyModule_AddFunctions(module, cuda_functions) &&
        !PyModule_AddFunctions(module, hold_functions) && add_notification_type(module) &&
        mesh_python_add_type(module, &engine_spec, &engine_type) &&
        mesh_python_add_type(module, &local_region_spec, &local_region_type) &&
        mesh_python_add_type(module, &remote_region_spec, &remote_region_type) &&
        mesh_python_add_type(module, &arena_buffer_spec, &arena_buffer_type) &&
        mesh_python_add_type(module, &hold_spec, &hold_type) &&
        mesh_python_add_type(module, &peer_spec, &peer_type) &&
        mesh_python_add_type(module, &link_spec, &link_type) &&
        mesh_python_add_type(module, &transfer_spec, &transfer_type))
        return module;
    Py_XDECREF(module);
    return NULL;
}
