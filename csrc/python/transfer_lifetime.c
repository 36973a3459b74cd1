#include "python/transfer_lifetime.h"

#include "engine/inbox.h"
#include "engine/wait.h"
#include "python/errors.h"
#include "python/watching.h"

/* The last Transfer object to be freed, and the last transfer that finished as it started, are kept
 * for the next call. Allocating them would be a tenth of the quickest read. The GIL guards both. */
static PyObject *spare;
static struct mesh_transfer *spare_transfer;

struct mesh_transfer *new_transfer(void)
{
    struct mesh_transfer *reused = spare_transfer;
    spare_transfer = NULL;
    return mesh_transfer_new(reused);
}

static TransferObject *allocate(void)
{
    PyObject *reused = spare;
    spare = NULL;
    return reused ? (TransferObject *)PyObject_Init(reused, transfer_type)
                  : PyObject_GC_New(TransferObject, transfer_type);
}

TransferObject *wrap_transfer(EngineObject *engine, struct mesh_transfer *transfer)
{
    TransferObject *self = allocate();
    if (self) {
        /* The fields are set one by one. The compiler would clear the whole structure with `rep
         * stos`, which is slow to start. */
        self->engine = engine;
        self->transfer = transfer;
        self->role = ROLE_MOVE;
        self->is_seen = self->uses_memory = false;
        self->nbytes = 0;
        self->parts = self->keepalive = self->result = self->failure = NULL;
        self->canceller = self->undoer = self->recipient = self->listeners = NULL;
        Py_INCREF((PyObject *)engine);
    } else if (transfer) {
        mesh_transfer_unref(transfer);
    }
    return self;
}

TransferObject *new_peerless_transfer(EngineObject *engine, enum transfer_role role)
{
    TransferObject *self = check_running(engine->context) ? wrap_transfer(engine, NULL) : NULL;
    if (self && !(self->transfer = mesh_transfer_new_peerless(engine->context))) {
        Py_DECREF(self);
        return (TransferObject *)PyErr_NoMemory();
    }
    if (self) {
        self->role = role;
        PyObject_GC_Track(self);
    }
    return self;
}

static void abandon(TransferObject *self)
{
    struct mesh_transfer *transfer = self->transfer;
    if (self->role == ROLE_MOVE && !transfer->peer && !spare_transfer) {
        mesh_plan_free(&transfer->plan); /* It was never queued, so it owns nothing else. */
        spare_transfer = transfer;
        return;
    }
    if (self->role == ROLE_MOVE && !mesh_transfer_is_done(transfer))
        mesh_transfer_leave_lanes(transfer);
    if (self->role == ROLE_RECEIVE_RESULT && !self->is_seen)
        mesh_inbox_discard(transfer);
    if (self->role == ROLE_RECEIVE && !self->keepalive)
        mesh_inbox_cancel(transfer);
    if (is_future(self) && !mesh_transfer_is_done(transfer))
        mesh_transfer_finish(transfer);
    if (is_future(self))
        mesh_map_remove(&self->engine->joined_futures, (uintptr_t)transfer);
    if (adopt_orphan(self))
        return;
    if (self->role == ROLE_RECEIVE)
        commit_dropped_receive(transfer);
    mesh_transfer_unref(transfer);
}

void transfer_dealloc(TransferObject *self)
{
    PyObject_GC_UnTrack(self);
    if (self->transfer && !mesh_context_is_inherited(self->engine->context))
        abandon(self);
    Py_XDECREF(self->parts);
    Py_XDECREF(self->keepalive);
    Py_XDECREF(self->result);
    Py_XDECREF(self->failure);
    Py_XDECREF(self->canceller);
    Py_XDECREF(self->undoer);
    Py_XDECREF(self->recipient);
    Py_DECREF(self->engine);
    if (spare)
        PyObject_GC_Del(self);
    else
        spare = (PyObject *)self;
    Py_DECREF((PyObject *)transfer_type);
}

/* A transfer that is under way hides its tensors, so that the garbage collector cannot clear
 * them. */
int transfer_traverse(TransferObject *self, visitproc visit, void *arg)
{
    if (is_done(self)) {
        Py_VISIT(self->parts);
        Py_VISIT(self->keepalive);
        Py_VISIT(self->result);
    }
    return 0;
}
