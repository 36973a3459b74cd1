#include "python/engine.h"

#include "base/cpu_quirks.h"
#include "engine/engine.h"
#include "engine/inbox.h"
#include "python/arguments.h"
#include "python/errors.h"
#include "python/future.h"
#include "python/join.h"
#include "python/lease.h"
#include "python/messaging.h"
#include "python/peer.h"
#include "python/region_names.h"
#include "python/regions.h"
#include "python/submit.h"
#include "python/views.h"
#include "python/watching.h"

static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    unsigned threads;
    int polls_busily;
    double timeout;
    unsigned long long unread_limit;
    PyObject *locals, *remotes, *completions;
    if (!PyArg_ParseTuple(arguments, "IpdKO!O!O", &threads, &polls_busily, &timeout, &unread_limit,
                          &PyDict_Type, &locals, &PyDict_Type, &remotes, &completions))
        return NULL;
    struct mesh_error error;
    if (!mesh_cpu_quirks_check(&error))
        return PyErr_Format(PyExc_ValueError, "%s", error.message);
    EngineObject *self = (EngineObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->locals = Py_NewRef(locals);
    self->remotes = Py_NewRef(remotes);
    self->completions = Py_NewRef(completions);
    if ((self->context =
             mesh_engine_start(threads, to_nanoseconds(timeout), polls_busily, &error))) {
        self->context->inbox->unread_limit = unread_limit;
        return (PyObject *)self;
    }
    Py_DECREF(self);
    return raise_error(&error);
}

static void engine_dealloc(EngineObject *self)
{
    if (self->context && !mesh_context_is_inherited(self->context)) {
        mesh_engine_stop(self->context);
        mesh_context_unref(self->context);
    }
    mesh_map_clear(&self->orphans); /* The agent's shutdown has released its values. */
    mesh_map_clear(&self->with_listeners);
    mesh_map_clear(&self->joined_futures);
    Py_DECREF(self->locals);
    Py_DECREF(self->remotes);
    Py_DECREF(self->completions);
    mesh_python_free(self);
}

static PyObject *engine_stop(EngineObject *self, PyObject *unused)
{
    MESH_WITHOUT_GIL(mesh_engine_stop(self->context));
    Py_RETURN_NONE;
}

static PyObject *engine_begin_closing(EngineObject *self, PyObject *unused)
{
    self->is_closing = true;
    mesh_deliveries_begin_closing(&self->context->deliveries);
    Py_RETURN_NONE;
}

static PyObject *engine_deliveries(EngineObject *self, PyObject *unused)
{
    struct mesh_deliveries *deliveries = &self->context->deliveries;
    unsigned long long succeeded = deliveries->succeeded, ended = succeeded + deliveries->failed;
    return Py_BuildValue("KK", deliveries->begun - ended, succeeded);
}

/* The engine must have stopped, so that the list no longer changes. */
static PyObject *engine_losses(EngineObject *self, PyObject *unused)
{
    struct mesh_deliveries *deliveries = &self->context->deliveries;
    PyObject *list = PyList_New(0);
    MESH_LIST_EACH(struct mesh_loss, loss, &deliveries->losses, node)
    if (list)
        mesh_python_append(&list,
                           Py_BuildValue("sKNN", loss->alias, (unsigned long long)loss->count,
                                         mesh_python_text(loss->latest.message),
                                         PyBool_FromLong(loss->excused == loss->count)));
    return list;
}

static PyObject *engine_fileno(EngineObject *self, PyObject *unused)
{
    return PyLong_FromLong(self->context->events.doorbell);
}

static PyObject *engine_next_event(EngineObject *self, PyObject *unused)
{
    struct mesh_event *event;
    while ((event = mesh_events_take(&self->context->events)) &&
           event->kind == MESH_EVENT_UNWANTED) {
        cancel_unwanted(self, event->subject);
        free(event);
    }
    if (!event)
        Py_RETURN_NONE;
    if (event->kind == MESH_EVENT_DONE)
        announce_done(self, event->subject);
    PyObject *tuple = Py_BuildValue(
        "iKKN", event->kind, (unsigned long long)event->subject, (unsigned long long)event->detail,
        PyBytes_FromStringAndSize(event->payload, (Py_ssize_t)event->length));
    free(event);
    return tuple;
}

static PyObject *engine_close_events(EngineObject *self, PyObject *unused)
{
    mesh_events_close(&self->context->events);
    Py_RETURN_NONE;
}

static PyObject *engine_is_inherited(EngineObject *self, void *unused)
{
    return PyBool_FromLong(mesh_context_is_inherited(self->context));
}

static PyGetSetDef fields[] = {
    MESH_GETTER("is_inherited", engine_is_inherited),
    {0},
};

static PyObject *engine_is_pinning(EngineObject *self, PyObject *arguments)
{
    LocalRegionObject *handle;
    if (!PyArg_ParseTuple(arguments, "O!", local_region_type, &handle))
        return NULL;
    return PyBool_FromLong(mesh_pinning_holds(self->context, handle->region));
}

static PyMethodDef methods[] = {
    MESH_METHOD("submit", engine_submit, METH_FASTCALL),
    MESH_METHOD("submit_arrays", engine_submit_arrays, METH_FASTCALL),
    MESH_METHOD("submit_views", engine_submit_views, METH_FASTCALL),
    MESH_METHOD("post", engine_post, METH_VARARGS),
    MESH_METHOD("notify", engine_notify, METH_FASTCALL),
    MESH_METHOD("next_notification", engine_next_notification, METH_O),
    MESH_METHOD("receive", engine_receive, METH_VARARGS),
    MESH_METHOD("poll_notifications", engine_poll_notifications, METH_NOARGS),
    MESH_METHOD("has_receives", engine_has_receives, METH_VARARGS),
    MESH_METHOD("fail_receives", engine_fail_receives, METH_VARARGS),
    MESH_METHOD("new_future", engine_new_future, METH_VARARGS),
    MESH_METHOD("join", engine_join, METH_VARARGS),
    MESH_METHOD("lend", engine_lend, METH_VARARGS),
    MESH_METHOD("lease_count", engine_lease_count, METH_NOARGS),
    MESH_METHOD("unread", engine_unread, METH_NOARGS),
    MESH_METHOD("deliveries", engine_deliveries, METH_NOARGS),
    MESH_METHOD("losses", engine_losses, METH_NOARGS),
    MESH_METHOD("begin_closing", engine_begin_closing, METH_NOARGS),
    MESH_METHOD("add_region", engine_add_region, METH_VARARGS),
    MESH_METHOD("owns", engine_owns, METH_O),
    MESH_METHOD("withdraw", engine_withdraw, METH_FASTCALL),
    MESH_METHOD("name_regions", engine_name_regions, METH_FASTCALL),
    MESH_METHOD("named_bytes", engine_named_bytes, METH_NOARGS),
    MESH_METHOD("is_pinning", engine_is_pinning, METH_VARARGS),
    MESH_METHOD("retire", engine_retire, METH_VARARGS),
    MESH_METHOD("new_peer", engine_new_peer, METH_O),
    MESH_METHOD("fileno", engine_fileno, METH_NOARGS),
    MESH_METHOD("next_event", engine_next_event, METH_NOARGS),
    MESH_METHOD("close_events", engine_close_events, METH_NOARGS),
    MESH_METHOD("stop", engine_stop, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, engine_new},
    {Py_tp_dealloc, engine_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, fields},
    {0},
};

PyType_Spec engine_spec = {"meshrdma._core.Engine", sizeof(EngineObject), 0, Py_TPFLAGS_DEFAULT,
                           slots};
