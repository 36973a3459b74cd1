/* What must happen when a transfer ends and nobody is blocked on it: its listeners are called, or
 * if its program has dropped it, its tensors are let go. The GIL makes each step here atomic. */
#include "python/objects.h"

bool adopt_orphan(TransferObject *self)
{
    bool is_under_way = self->keepers && mesh_transfer_watch(self->transfer);
    if (is_under_way)
        mesh_map_add(&self->engine->orphans, (uintptr_t)self->transfer, Py_NewRef(self->keepers));
    return is_under_way;
}

void let_go_of_receiver(struct mesh_transfer *receiver)
{
    mesh_inbox_keep(receiver);
    if (receiver->claims)
        mesh_inbox_end_claim(receiver, MESH_CLAIM_DROP, NULL);
}

PyObject *transfer_listen(TransferObject *self, PyObject *listener)
{
    if (!check_not_inherited(self->engine->engine))
        return NULL;
    PyObject *fresh = PyList_New(0); /* first, since allocating may run a finalizer */
    if (!fresh)
        return NULL;
    bool is_under_way = self->transfer && mesh_transfer_watch(self->transfer);
    if (is_under_way && !self->listeners) {
        self->listeners = Py_NewRef(fresh);
        mesh_map_add(&self->engine->listened, (uintptr_t)self->transfer,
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
    mesh_map_remove(&self->engine->listened, (uintptr_t)self->transfer);
    return listeners;
}

PyObject *transfer_unlisten(TransferObject *self, PyObject *listener)
{
    for (Py_ssize_t i = 0; self->listeners && i < PyList_Size(self->listeners); i++)
        if (PyList_GetItem(self->listeners, i) == listener &&
            PyList_SetSlice(self->listeners, i, i + 1, NULL))
            return NULL;
    /* Or a receiver that its program has dropped would live on and take a letter. */
    if (self->listeners && !PyList_Size(self->listeners)) {
        Py_DECREF(take_listeners(self));
        Py_DECREF(self);
    }
    Py_RETURN_NONE;
}

void announce_done(EngineObject *engine, uint64_t cookie)
{
    struct mesh_transfer *transfer = (struct mesh_transfer *)(uintptr_t)cookie;
    TransferObject *self = mesh_map_get(&engine->listened, cookie);
    /* The event may be that of an earlier transfer at the same address. */
    if ((!self && !mesh_map_get(&engine->orphans, cookie)) || !mesh_transfer_is_done(transfer))
        return;
    if (!self) {
        PyObject *keepers = mesh_map_remove(&engine->orphans, cookie);
        if (!transfer->peer)
            let_go_of_receiver(transfer);
        mesh_transfer_unref(transfer);
        Py_DECREF(keepers);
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
