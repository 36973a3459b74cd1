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

/* Arguments: the peer, and the name to listen under. */
static PyObject *open_link(PyObject *module, PyObject *arguments)
{
    PyObject *owner;
    const char *name;
    struct mesh_peer *peer;
    if (!PyArg_ParseTuple(arguments, "Os", &owner, &name) || !(peer = api->peer_of(owner)))
        return NULL;
    struct mesh_shm_link *link;
    struct mesh_error error;
    bool opened = mesh_shm_link_new(peer, name, &link, &error);
    PyObject *wrapped = api->wrap_link(&link->link);
    if (wrapped && !opened) {
        Py_DECREF(wrapped);
        return api->raise(&error);
    }
    return wrapped;
}

static struct mesh_shm_link *link_with_token(PyObject *wrapped, Py_ssize_t token_length)
{
    if (token_length == MESH_SHM_TOKEN_BYTES)
        return (struct mesh_shm_link *)api->link_of(wrapped);
    PyErr_SetString(PyExc_ValueError, "the token has the wrong length");
    return NULL;
}

/* Arguments: the link, the peer's name, the token, and the descriptors of the liveness futex and
 * the arena. */
static PyObject *send_descriptors(PyObject *module, PyObject *arguments)
{
    PyObject *wrapped;
    struct mesh_shm_link *link;
    const char *name, *token;
    Py_ssize_t length;
    int liveness, arena;
    if (!PyArg_ParseTuple(arguments, "Osy#ii", &wrapped, &name, &token, &length, &liveness,
                          &arena) ||
        !(link = link_with_token(wrapped, length)))
        return NULL;
    struct mesh_error error;
    if (!mesh_shm_link_send(link, name, token, liveness, arena, &error))
        return api->raise(&error);
    Py_RETURN_NONE;
}

/* Arguments: the link, the token that the peer must present, and whether this end has dialled. */
static PyObject *join_link(PyObject *module, PyObject *arguments)
{
    PyObject *wrapped;
    struct mesh_shm_link *link;
    const char *token;
    Py_ssize_t length;
    int is_dialler, probe_error;
    if (!PyArg_ParseTuple(arguments, "Oy#p", &wrapped, &token, &length, &is_dialler) ||
        !(link = link_with_token(wrapped, length)))
        return NULL;
    struct mesh_error error;
    if (!mesh_shm_link_join(link, token, is_dialler, &probe_error, &error))
        return api->raise(&error);
    return PyLong_FromLong(probe_error);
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
        MESH_METHOD("open_link", open_link, METH_VARARGS),
        MESH_METHOD("send_descriptors", send_descriptors, METH_VARARGS),
        MESH_METHOD("join_link", join_link, METH_VARARGS),
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "meshrdma._transports._shm",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = (api = mesh_python_import_api()) ? PyModule_Create(&definition) : NULL;
    if (module && !mesh_python_add_type(module, &liveness_spec, &liveness_type))
        Py_CLEAR(module);
    return module;
}
