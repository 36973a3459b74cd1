#include "python/tls.h"

#include "python/errors.h"
#include "python/types.h"
#include "tls/openssl.h"
#include "tls/session.h"

static bool is_loaded;

/* The argument is the library's path, or None for the system's. The GIL keeps other callers out. */
static PyObject *load_tls(PyObject *module, PyObject *arguments)
{
    const char *path;
    struct mesh_error error;
    if (!PyArg_ParseTuple(arguments, "z", &path))
        return NULL;
    if (!mesh_tls_load(path, &error))
        return raise_error(&error);
    is_loaded = true;
    return mesh_python_text(mesh_openssl.OpenSSL_version(MESH_OPENSSL_VERSION));
}

static void release(void *tls)
{
    mesh_tls_free(tls);
}

static PyObject *session_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    const char *key;
    Py_ssize_t length;
    int is_client;
    if (!PyArg_ParseTuple(arguments, "y#p", &key, &length, &is_client))
        return NULL;
    if (!is_loaded || length != MESH_TLS_KEY_BYTES)
        return PyErr_Format(PyExc_ValueError, "a session needs load_tls, and a key of %d bytes",
                            MESH_TLS_KEY_BYTES);
    struct mesh_error error;
    struct mesh_tls *tls = mesh_tls_new(key, is_client, &error);
    return tls ? mesh_python_own(type, tls, release) : raise_error(&error);
}

int to_tls(PyObject *object, void *result)
{
    struct mesh_tls **tls = result;
    *tls = Py_IS_TYPE(object, tls_type) ? ((OwnerObject *)object)->resource : NULL;
    if (!*tls && object != Py_None)
        PyErr_SetString(PyExc_ValueError, "expected an open TlsSession, or None");
    return *tls || object == Py_None;
}

bool take_tls(PyObject *object, struct mesh_tls **tls)
{
    if (!to_tls(object, tls))
        return false;
    if (*tls)
        ((OwnerObject *)object)->resource = NULL;
    return true;
}

static PyObject *session_export_secret(PyObject *self, PyObject *unused)
{
    struct mesh_tls *tls;
    struct mesh_error error;
    unsigned char secret[MESH_TLS_KEY_BYTES];
    if (!to_tls(self, &tls))
        return NULL;
    if (!mesh_tls_export(tls, secret, &error))
        return raise_error(&error);
    return PyBytes_FromStringAndSize((char *)secret, sizeof secret);
}

PyMethodDef tls_functions[] = {MESH_METHOD("load_tls", load_tls, METH_VARARGS), {0}};

static PyMethodDef methods[] = {
    MESH_METHOD("close", mesh_python_owner_close, METH_NOARGS),
    MESH_METHOD("export_secret", session_export_secret, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, session_new},
    {Py_tp_dealloc, mesh_python_owner_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec tls_spec = {"meshrdma._core.TlsSession", sizeof(OwnerObject), 0, Py_TPFLAGS_DEFAULT,
                        slots};
