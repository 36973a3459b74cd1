/* The extension module meshrdma._transports._shm. */
#include "python/api.h"

#include "transports/shm/liveness.h"
#include "transports/shm/shm.h"

static const struct mesh_python_api *api;
static PyTypeObject *liveness_type;

static PyObject *liveness_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    struct mesh_error error;
    struct mesh_liveness *liveness = mesh_liveness_start(&error);
    return liveness ? mesh_python_own(type, liveness, (mesh_python_release)mesh_liveness_stop)
                    : api->raise(&error);
}

static PyObject *liveness_fileno(OwnerObject *self, PyObject *unused)
{
    struct mesh_liveness *liveness = self->resource;
    return PyLong_FromLong(liveness ? liveness->fd : -1);
}

static PyObject *open_link(PyObject *module, PyObject *owner)
{
    struct mesh_peer *peer = api->peer_of(owner);
    if (!peer)
        return NULL;
    struct mesh_shm_link *link;
    struct mesh_error error;
    bool opened = mesh_shm_link_new(peer, &link, &error);
    PyObject *wrapped = api->wrap_link(&link->link);
    if (wrapped && !opened) {
        Py_DECREF(wrapped);
        return api->raise(&error);
    }
    return wrapped;
}

/* Arguments: the link, the control socket, the message, and the descriptors of the liveness futex
 * and the arena. Returns False if this user has too many descriptors in flight just now. */
static PyObject *send_descriptors(PyObject *module, PyObject *arguments)
{
    PyObject *wrapped;
    struct mesh_link *link;
    const char *message;
    Py_ssize_t length;
    int socket, liveness, arena;
    if (!PyArg_ParseTuple(arguments, "Oiy#ii", &wrapped, &socket, &message, &length, &liveness,
                          &arena) ||
        !(link = api->link_of(wrapped)))
        return NULL;
    struct mesh_error error;
    if (mesh_shm_link_send((struct mesh_shm_link *)link, socket, message, (size_t)length, liveness,
                           arena, &error))
        Py_RETURN_TRUE;
    return errno == ETOOMANYREFS ? PyBool_FromLong(false) : api->raise(&error);
}

/* Arguments: the link and the control socket. */
static PyObject *join_link(PyObject *module, PyObject *arguments)
{
    PyObject *wrapped;
    struct mesh_link *link;
    int socket, probe_error;
    if (!PyArg_ParseTuple(arguments, "Oi", &wrapped, &socket) || !(link = api->link_of(wrapped)))
        return NULL;
    struct mesh_error error;
    if (!mesh_shm_link_join((struct mesh_shm_link *)link, socket, &probe_error, &error))
        return api->raise(&error);
    return PyLong_FromLong(probe_error);
}

static PyObject *is_unmapped(PyObject *module, PyObject *wrapped)
{
    struct mesh_link *link = api->link_of(wrapped);
    return link ? PyBool_FromLong(mesh_shm_link_is_unmapped((struct mesh_shm_link *)link)) : NULL;
}

static PyMethodDef liveness_methods[] = {
    MESH_METHOD("fileno", liveness_fileno, METH_NOARGS),
    MESH_METHOD("end", mesh_python_owner_close, METH_NOARGS),
    {0},
};

static PyType_Slot liveness_slots[] = {
    {Py_tp_new, liveness_new},
    {Py_tp_dealloc, mesh_python_owner_dealloc},
    {Py_tp_methods, liveness_methods},
    {0},
};

static PyType_Spec liveness_spec = {"meshrdma._transports._shm.LivenessFutex", sizeof(OwnerObject),
                                    0, Py_TPFLAGS_DEFAULT, liveness_slots};

PyMODINIT_FUNC PyInit__shm(void)
{
    static PyMethodDef functions[] = {
        MESH_METHOD("open_link", open_link, METH_O),
        MESH_METHOD("send_descriptors", send_descriptors, METH_VARARGS),
        MESH_METHOD("join_link", join_link, METH_VARARGS),
        MESH_METHOD("is_unmapped", is_unmapped, METH_O),
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "meshrdma._transports._shm",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = (api = mesh_python_import_api()) ? PyModule_Create(&definition) : NULL;
    if (module && !mesh_python_add_type(module, &liveness_spec, &liveness_type))
        Py_CLEAR(module);
    return module;
}
