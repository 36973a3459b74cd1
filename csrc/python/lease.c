#include "python/lease.h"

#include <inttypes.h>
#include <stdio.h>

#include "python/arguments.h"
#include "python/errors.h"

enum { WORD_DIGITS = 16, ID_DIGITS = 2 * WORD_DIGITS };

typedef struct {
    PyObject ob_base;
    struct mesh_context *context; /* a reference */
    struct mesh_lease *lease;
} LeaseObject;

bool lease_id_from(PyObject *text, struct mesh_lease_id *id)
{
    if (!PyUnicode_Check(text)) {
        PyObject *kind = PyType_GetName(Py_TYPE(text));
        if (kind)
            PyErr_Format(PyExc_TypeError,
                         "lease must be the `id` of a Lease, which is a str, not %U", kind);
        Py_XDECREF(kind);
        return false;
    }
    uint64_t words[2] = {0, 0};
    bool is_id = PyUnicode_GetLength(text) == ID_DIGITS;
    for (int i = 0; is_id && i < ID_DIGITS; i++) {
        Py_UCS4 digit = PyUnicode_ReadChar(text, i);
        is_id = (digit >= '0' && digit <= '9') || (digit >= 'a' && digit <= 'f');
        words[i / WORD_DIGITS] =
            words[i / WORD_DIGITS] << 4 | (digit <= '9' ? digit - '0' : digit - 'a' + 10);
    }
    if (!is_id)
        PyErr_Format(PyExc_ValueError,
                     "lease must be the `id` of a Lease, which is %d hexadecimal digits in lower "
                     "case, not %.80R",
                     ID_DIGITS, text);
    *id = (struct mesh_lease_id){words[0], words[1]};
    return is_id;
}

PyObject *engine_lend(EngineObject *self, PyObject *arguments)
{
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !check_running(self->context))
        return NULL;
    struct mesh_error error;
    struct mesh_lease *lease = mesh_lease_new(self->context, to_nanoseconds(seconds), &error);
    if (!lease)
        return raise_error(&error);
    LeaseObject *object = PyObject_New(LeaseObject, lease_type);
    if (object) {
        *object = (LeaseObject){object->ob_base, mesh_context_ref(self->context), lease};
    } else {
        mesh_lease_revoke(self->context, lease);
        mesh_lease_unref(lease);
    }
    return (PyObject *)object;
}

static void lease_dealloc(LeaseObject *self)
{
    if (!mesh_context_is_inherited(self->context)) {
        mesh_lease_unref(self->lease);
        mesh_context_unref(self->context);
    }
    mesh_python_free(self);
}

static PyObject *lease_renew(LeaseObject *self, PyObject *arguments)
{
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !check_not_inherited(self->context))
        return NULL;
    return PyBool_FromLong(mesh_lease_renew(self->context, self->lease, to_nanoseconds(seconds)));
}

static PyObject *lease_end(LeaseObject *self, PyObject *unused)
{
    if (!check_not_inherited(self->context))
        return NULL;
    mesh_lease_revoke(self->context, self->lease);
    return PyBool_FromLong(!atomic_load(&self->lease->writers));
}

static PyObject *lease_await_writers(LeaseObject *self, PyObject *arguments)
{
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds))
        return NULL;
    bool are_gone;
    uint64_t deadline = mesh_now() + to_nanoseconds(seconds);
    MESH_WITHOUT_GIL(are_gone = mesh_lease_await_writers(self->lease, deadline));
    return PyBool_FromLong(are_gone);
}

static PyObject *lease_id(LeaseObject *self, void *unused)
{
    char text[ID_DIGITS + 1];
    snprintf(text, sizeof text, "%016" PRIx64 "%016" PRIx64, self->lease->id.key,
             self->lease->id.secret);
    return PyUnicode_FromString(text);
}

static PyObject *lease_holds_memory(LeaseObject *self, void *unused)
{
    if (!check_not_inherited(self->context))
        return NULL;
    return PyBool_FromLong(mesh_lease_holds_memory(&self->context->leases, self->lease));
}

PyObject *engine_lease_count(EngineObject *self, PyObject *unused)
{
    struct mesh_leases *leases = &self->context->leases;
    pthread_mutex_lock(&leases->lock);
    size_t count = leases->by_key.count;
    pthread_mutex_unlock(&leases->lock);
    return PyLong_FromSize_t(count);
}

static PyMethodDef methods[] = {
    MESH_METHOD("renew", lease_renew, METH_VARARGS),
    MESH_METHOD("end", lease_end, METH_NOARGS),
    MESH_METHOD("await_writers", lease_await_writers, METH_VARARGS),
    {0},
};

static PyGetSetDef fields[] = {
    MESH_GETTER("id", lease_id),
    MESH_GETTER("holds_memory", lease_holds_memory),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, lease_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, fields},
    {0},
};

PyType_Spec lease_spec = {"meshrdma._core.Lease", sizeof(LeaseObject), 0, MESH_INTERNAL_TYPE,
                          slots};
