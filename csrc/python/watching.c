#include "python/watching.h"

#include "engine/inbox.h"
#include "engine/wait.h"
#include "python/errors.h"

bool adopt_orphan(TransferObject *self)
{
    bool is_under_way = self->keepalive && mesh_transfer_watch(self->transfer);
    if (is_under_way)
        mesh_map_add(&self->engine->orphans, (uintptr_t)self->transfer, Py_NewRef(self->keepalive));
    return is_under_way;
}

void commit_dropped_receive(struct mesh_transfer *receive)
{
    mesh_inbox_commit(receive);
    if (receive->claims)
        mesh_inbox_end_claim(receive, MESH_CLAIM_DROP, NULL);
}

PyObject *transfer_listen(TransferObject *self, PyObject *listener)
{
    if (!check_not_inherited(self->engine->context))
        return NULL;
    /* This comes first, since allocating may run a finalizer. */
    PyObject *fresh = PyList_New(0);
    if (!fresh)
        return NULL;
    bool is_under_way = self->transfer && mesh_transfer_watch(self->transfer);
    if (is_under_way && !self->listeners) {
        self->listeners = Py_NewRef(fresh);
        mesh_map_add(&self->engine->with_listeners, (uintptr_t)self->transfer,
                     Py_NewRef((PyObject *)self));
    }
    Py_DECREF(fresh);
    if (is_under_way && PyList_Append(self->listeners, listener))
        return NULL;
    return PyBool_FromLong(is_under_way);
}

/* Returns the listeners, and leaves the caller with the table's reference to the transfer. */
static PyObject *take_listeners(TransferObject *self)
{
    PyObject *listeners = self->listeners;
    self->listeners = NULL;
    mesh_map_remove(&self->engine->with_listeners, (uintptr_t)self->transfer);
    return listeners;
}

PyObject *transfer_unlisten(TransferObject *self, PyObject *listener)
{
    for (Py_ssize_t i = 0; self->listeners && i < PyList_Size(self->listeners); i++)
        if (PyList_GetItem(self->listeners, i) == listener &&
            PyList_SetSlice(self->listeners, i, i + 1, NULL))
            return NULL;
    /* Otherwise a receive that the program has dropped would live on and take a message. */
    if (self->listeners && !PyList_Size(self->listeners)) {
        Py_DECREF(take_listeners(self));
        Py_DECREF(self);
    }
    Py_RETURN_NONE;
}

void announce_done(EngineObject *engine, uint64_t cookie)
{
    struct mesh_transfer *transfer = (struct mesh_transfer *)(uintptr_t)cookie;
    TransferObject *self = mesh_map_get(&engine->with_listeners, cookie);
    /* The event may be that of an earlier transfer at the same address. */
    if ((!self && !mesh_map_get(&engine->orphans, cookie)) || !mesh_transfer_is_done(transfer))
        return;
    if (!self) {
        PyObject *keepalive = mesh_map_remove(&engine->orphans, cookie);
        if (!transfer->peer)
            commit_dropped_receive(transfer);
        mesh_transfer_unref(transfer);
        Py_DECREF(keepalive);
        return;
    }
    PyObject *listeners = take_listeners(self);
    for (Py_ssize_t i = 0; i < PyList_Size(listeners); i++) {
        PyObject *result = PyObject_CallFunctionObjArgs(PyList_GetItem(listeners, i), self, NULL);
        if (!result)
            PyErr_WriteUnraisable(PyList_GetItem(listeners, i));
        Py_XDECREF(result);
    }
    Py_DECREF(listeners);
    Py_DECREF(self);
}
