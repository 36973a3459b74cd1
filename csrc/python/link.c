#include "python/link.h"

#include "engine/monitor.h"
#include "link/remotes.h"
#include "python/arguments.h"
#include "python/errors.h"
#include "python/lazy_gil.h"
#include "python/tls.h"

typedef struct {
    PyObject ob_base;
    struct mesh_link *link;
} LinkObject;

static void discard(struct mesh_link *link)
{
    mesh_link_fail(link, "it was abandoned");
    mesh_link_close(link);
    mesh_link_unref(link);
}

PyObject *wrap_link(struct mesh_link *link)
{
    LinkObject *self = PyObject_New(LinkObject, link_type);
    if (self)
        self->link = link;
    else
        discard(link);
    return (PyObject *)self;
}

struct mesh_link *link_of(PyObject *object)
{
    if (Py_IS_TYPE(object, link_type))
        return ((LinkObject *)object)->link;
    PyErr_SetString(PyExc_TypeError, "expected a Link");
    return NULL;
}

static void link_dealloc(LinkObject *self)
{
    if (!mesh_context_is_inherited(self->link->peer->context))
        discard(self->link);
    mesh_python_free(self);
}

static PyObject *link_start(LinkObject *self, PyObject *arguments)
{
    int control_fd;
    double heartbeat_period;
    PyObject *session;
    struct mesh_tls *tls;
    if (!PyArg_ParseTuple(arguments, "(iO)d", &control_fd, &session, &heartbeat_period) ||
        !take_tls(session, &tls))
        return NULL;
    struct mesh_error error;
    uint64_t period = MESH_MAX(to_nanoseconds(heartbeat_period), MESH_MILLISECOND);
    if (!mesh_monitor_start_link(self->link, control_fd, tls, period, &error))
        return raise_error(&error);
    Py_RETURN_NONE;
}

static PyObject *link_attach(LinkObject *self, PyObject *unused)
{
    mesh_peer_attach(self->link);
    Py_RETURN_NONE;
}

static PyObject *link_drain(LinkObject *self, PyObject *unused)
{
    return PyBool_FromLong(mesh_peer_drain(self->link));
}

static PyObject *link_send(LinkObject *self, PyObject *message)
{
    char *bytes;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(message, &bytes, &length))
        return NULL;
    mesh_control_send(&self->link->control, MESH_FRAME_PYTHON, bytes, (size_t)length);
    Py_RETURN_NONE;
}

static PyObject *link_revoke(LinkObject *self, PyObject *arguments)
{
    unsigned long long id;
    if (!PyArg_ParseTuple(arguments, "K", &id))
        return NULL;
    mesh_control_send(&self->link->control, MESH_FRAME_REVOKE, &id, sizeof id);
    mesh_link_notify_lanes(self->link);
    Py_RETURN_NONE;
}

static PyObject *link_close(LinkObject *self, PyObject *arguments)
{
    const char *reason, *goodbye;
    if (!PyArg_ParseTuple(arguments, "ss", &reason, &goodbye) ||
        !check_not_inherited(self->link->peer->context))
        return NULL;
    mesh_link_fail_with_goodbye(self->link, reason, goodbye);
    MESH_WITHOUT_GIL(mesh_link_close(self->link));
    Py_RETURN_NONE;
}

static PyObject *link_is_quiesced(LinkObject *self, PyObject *unused)
{
    bool is_quiesced;
    MESH_WITHOUT_GIL(is_quiesced = mesh_link_is_quiesced(self->link));
    return PyBool_FromLong(is_quiesced);
}

static PyObject *link_pack_rkey(LinkObject *self, PyObject *arguments)
{
    LocalRegionObject *handle;
    if (!PyArg_ParseTuple(arguments, "O!", local_region_type, &handle))
        return NULL;
    struct mesh_error error;
    void *packed;
    size_t length;
    struct lazy_gil gil = {{lazy_gil_release}, NULL};
    if (self->link->transport->register_memory)
        lazy_gil_release(&gil.caller);
    bool is_packed = mesh_link_pack_rkey(self->link, handle->region, &packed, &length, &error);
    lazy_gil_restore(&gil);
    if (!is_packed)
        return raise_error(&error);
    PyObject *bytes = PyBytes_FromStringAndSize(packed, (Py_ssize_t)length);
    free(packed);
    return bytes;
}

static PyObject *link_unpack_rkey(LinkObject *self, PyObject *arguments)
{
    RemoteRegionObject *handle;
    PyObject *packed;
    if (!PyArg_ParseTuple(arguments, "O!S", remote_region_type, &handle, &packed))
        return NULL;
    struct mesh_error error;
    if (!mesh_remote_unpack_rkey(handle->remote, self->link, PyBytes_AsString(packed),
                                 (size_t)PyBytes_Size(packed), &error))
        return raise_error(&error);
    Py_RETURN_NONE;
}

static PyObject *link_id(LinkObject *self, void *unused)
{
    return PyLong_FromUnsignedLongLong(self->link->id);
}

static PyObject *link_failure(LinkObject *self, void *unused)
{
    if (!atomic_load(&self->link->failed))
        Py_RETURN_NONE;
    return mesh_python_text(self->link->error.message);
}

static PyObject *link_note(LinkObject *self, void *unused)
{
    const char *note = atomic_load(&self->link->note);
    return note ? mesh_python_text(note) : Py_NewRef(Py_None);
}

static PyObject *link_registers_memory(LinkObject *self, void *unused)
{
    return PyBool_FromLong(self->link->transport->register_memory != NULL);
}

static PyMethodDef methods[] = {
    MESH_METHOD("start", link_start, METH_VARARGS),
    MESH_METHOD("attach", link_attach, METH_NOARGS),
    MESH_METHOD("drain", link_drain, METH_NOARGS),
    MESH_METHOD("send", link_send, METH_O),
    MESH_METHOD("revoke", link_revoke, METH_VARARGS),
    MESH_METHOD("close", link_close, METH_VARARGS),
    MESH_METHOD("is_quiesced", link_is_quiesced, METH_NOARGS),
    MESH_METHOD("pack_rkey", link_pack_rkey, METH_VARARGS),
    MESH_METHOD("unpack_rkey", link_unpack_rkey, METH_VARARGS),
    {0},
};

static PyGetSetDef fields[] = {
    MESH_GETTER("id", link_id),
    MESH_GETTER("failure", link_failure),
    MESH_GETTER("note", link_note),
    MESH_GETTER("registers_memory", link_registers_memory),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, link_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, fields},
    {0},
};

PyType_Spec link_spec = {"meshrdma._core.Link", sizeof(LinkObject), 0, MESH_INTERNAL_TYPE, slots};
