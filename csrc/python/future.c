#include "python/future.h"

#include "engine/inbox.h"
#include "engine/join.h"
#include "python/errors.h"
#include "python/transfer_lifetime.h"

/* Arguments: canceller, uses_memory, recipient[, undoer, keeper]. The last two make it a
 * ROLE_RECEIVE_FUTURE. */
PyObject *engine_new_future(EngineObject *self, PyObject *arguments)
{
    PyObject *canceller, *undoer = NULL, *keeper = NULL;
    int uses_memory;
    const char *recipient;
    if (!PyArg_ParseTuple(arguments, "Opz|OO", &canceller, &uses_memory, &recipient, &undoer,
                          &keeper))
        return NULL;
    TransferObject *future =
        new_peerless_transfer(self, undoer ? ROLE_RECEIVE_FUTURE : ROLE_FUTURE);
    if (!future)
        return NULL;
    future->canceller = Py_NewRef(canceller);
    future->undoer = Py_XNewRef(undoer);
    future->keepalive = Py_XNewRef(keeper);
    future->uses_memory = uses_memory;
    if (recipient) {
        /* This object owns the text that `recipient` points to. */
        future->recipient = Py_NewRef(PyTuple_GetItem(arguments, 2));
        future->transfer->recipient = recipient;
        future->transfer->is_delivery = true;
        mesh_deliveries_begin(&self->context->deliveries, future->transfer);
    }
    return (PyObject *)future;
}

/* Arguments: result, failure[, is_cancelled]. Returns False if the future had been finished before.
 */
PyObject *transfer_finish(TransferObject *self, PyObject *arguments)
{
    PyObject *result, *failure;
    int is_cancelled = false;
    if (!PyArg_ParseTuple(arguments, "OO|p", &result, &failure, &is_cancelled))
        return NULL;
    /* A join needs only the status. It takes its exception from `failure`. */
    struct mesh_error error = {is_cancelled ? MESH_CANCELLED : MESH_OTHER, "a part of it failed"};
    if (failure != Py_None && self->recipient) {
        PyObject *exception = PyObject_CallNoArgs(failure);
        bool is_known = exception && error_from(exception, &error);
        Py_XDECREF(exception);
        if (!is_known)
            return NULL;
    }
    if (!is_future(self) || is_done(self))
        Py_RETURN_FALSE;
    self->result = Py_NewRef(result);
    self->failure = failure == Py_None ? NULL : Py_NewRef(failure);
    if (self->failure)
        self->transfer->error = mesh_alloc_copy(&error, sizeof error);
    mesh_transfer_finish(self->transfer);
    /* A shutdown fails its futures after the monitor thread has stopped. */
    if (atomic_load(&self->transfer->state) & MESH_TRANSFER_JOINED)
        mesh_joins_advance(self->engine->context);
    Py_CLEAR(self->canceller);
    Py_RETURN_TRUE;
}

/* Cancels a ROLE_RECEIVE_FUTURE that has fetched its message, unless the program has seen that. The
 * undoer saves the bytes from the buffer, and returns the receive that has the message. */
PyObject *undo_fetch(TransferObject *self)
{
    PyObject *undoer = self->undoer, *keepalive = Py_XNewRef(self->keepalive);
    self->undoer = NULL;
    TransferObject *arrival = (TransferObject *)PyObject_CallNoArgs(undoer);
    bool is_undone = arrival && !self->is_seen &&
                     mesh_inbox_end_claim(arrival->transfer, MESH_CLAIM_GIVE_BACK, NULL);
    if (is_undone)
        self->transfer->error =
            mesh_alloc_copy(arrival->transfer->error, sizeof(struct mesh_error));
    Py_XDECREF((PyObject *)arrival);
    Py_XDECREF(keepalive);
    Py_DECREF(undoer);
    return arrival ? PyBool_FromLong(is_undone) : NULL;
}
