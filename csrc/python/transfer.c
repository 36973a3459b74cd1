#include "python/transfer.h"

#include <math.h>

#include "engine/inbox.h"
#include "engine/join.h"
#include "python/arguments.h"
#include "python/docstrings.h"
#include "python/errors.h"
#include "python/future.h"
#include "python/join.h"
#include "python/lazy_gil.h"
#include "python/messaging.h"
#include "python/transfer_lifetime.h"
#include "python/watching.h"

/* A wait looks for Ctrl-C this often, in case another thread took the signal. */
#define SIGNAL_CHECK_PERIOD (100 * MESH_MILLISECOND)

/* The same as is_done, for when the program will be told the answer. It commits a receive. */
static bool see_done(TransferObject *self)
{
    if (!is_done(self))
        return false;
    if (is_receive(self) && !self->is_seen) {
        if (mesh_context_is_inherited(self->engine->context))
            return false; /* Only the parent process can decide which message it gets. */
        mesh_inbox_commit(self->transfer);
    }
    for (Py_ssize_t i = 0; !self->is_seen && i < part_count(self); i++)
        see_done(part_at(self, i));
    self->is_seen = true;
    Py_CLEAR(self->undoer);
    Py_CLEAR(self->keepalive);
    return true;
}

/* Records that the program has the error of a finished transfer, or does not want it. */
static void acknowledge(TransferObject *self)
{
    struct mesh_context *context = self->engine->context;
    if (self->transfer && self->transfer->is_loss && !mesh_context_is_inherited(context))
        mesh_deliveries_acknowledge(&context->deliveries, self->transfer);
    if (self->role == ROLE_JOIN && !self->is_acknowledged) {
        self->is_acknowledged = true;
        for (Py_ssize_t i = 0; i < part_count(self); i++)
            acknowledge(part_at(self, i));
    }
}

/* These four need the transfer to be done. The exception is made anew each time, since the
 * traceback of a stored one would keep the transfer alive. */
static bool has_failed(TransferObject *self)
{
    return self->failure || (self->transfer && self->transfer->error);
}

static PyObject *make_exception(TransferObject *self)
{
    if (self->role == ROLE_JOIN && self->transfer->join->failed != MESH_NO_PART)
        return make_exception(part_at(self, (Py_ssize_t)self->transfer->join->failed));
    return self->failure ? PyObject_CallNoArgs(self->failure)
                         : exception_from(self->transfer->error);
}

static PyObject *outcome_of(TransferObject *self);

/* The list is made once, so that `wait` always returns the same object. */
static PyObject *results_of_parts(TransferObject *self)
{
    PyObject *results = PyList_New(0);
    for (Py_ssize_t i = 0; results && i < part_count(self); i++)
        mesh_python_append(&results, outcome_of(part_at(self, i)));
    if (results && !self->result)
        self->result = Py_NewRef(results);
    return results;
}

static PyObject *outcome_of(TransferObject *self)
{
    if (has_failed(self)) {
        acknowledge(self);
        PyObject *exception = make_exception(self);
        if (exception)
            PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
        Py_XDECREF(exception);
        return NULL;
    }
    if (is_receive(self))
        return result_of_am(self->transfer->am);
    if (self->role == ROLE_JOIN && !self->result)
        return results_of_parts(self);
    return Py_NewRef(self->result ? self->result : Py_None);
}

static void raise_timeout(TransferObject *self, uint64_t timeout)
{
    unsigned long long waited = timeout / MESH_MILLISECOND;
    if (self->role == ROLE_MOVE)
        PyErr_Format(PyExc_TimeoutError,
                     "the transfer with peer '%s' is not done after %llu ms; it goes on, so "
                     "wait again or cancel it before reusing its buffer",
                     self->transfer->peer->alias, waited);
    else
        PyErr_Format(PyExc_TimeoutError,
                     "%s after %llu ms; the transfer goes on, so wait again or cancel it",
                     is_receive(self) ? "nothing has arrived" : "not done", waited);
}

static bool parse_timeout(PyObject *const *arguments, Py_ssize_t count, PyObject *keywords,
                          uint64_t *timeout)
{
    *timeout = MESH_NEVER;
    Py_ssize_t given = count + (keywords ? Py_SIZE(keywords) : 0);
    if (given > 1 || (given > count &&
                      PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "timeout"))) {
        PyErr_SetString(PyExc_TypeError, "the only argument is `timeout`");
        return false;
    }
    if (!given || arguments[0] == Py_None)
        return true;
    double seconds = PyFloat_AsDouble(arguments[0]);
    if (isnan(seconds))
        PyErr_SetString(PyExc_ValueError, "timeout must be a number of seconds or None, not NaN");
    if (PyErr_Occurred())
        return false;
    *timeout = to_nanoseconds(seconds);
    return true;
}

static bool await_done(TransferObject *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords)
{
    uint64_t timeout;
    if (!parse_timeout(arguments, count, keywords, &timeout))
        return false;
    if (see_done(self))
        return true;
    if (!check_not_inherited(self->engine->context))
        return false;
    if (needs_event_loop(self) && timeout) {
        PyObject *none = PyObject_CallMethod(self->engine->completions, "check_may_wait", NULL);
        if (!none)
            return false;
        Py_DECREF(none);
    }
    uint64_t deadline = timeout == MESH_NEVER ? MESH_NEVER : mesh_now() + timeout;
    for (uint64_t left = timeout;;) {
        struct lazy_gil gil = {{lazy_gil_release}, NULL};
        mesh_transfer_wait(self->transfer, MESH_MIN(left, SIGNAL_CHECK_PERIOD), &gil.caller);
        lazy_gil_restore(&gil);
        if (see_done(self))
            return true;
        if (PyErr_CheckSignals())
            break;
        uint64_t now = mesh_now();
        if (now >= deadline) {
            raise_timeout(self, timeout);
            break;
        }
        left = deadline - now;
    }
    mesh_transfer_leave_unattended(self->transfer);
    return false;
}

static PyObject *transfer_wait(TransferObject *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords)
{
    return await_done(self, arguments, count, keywords) ? outcome_of(self) : NULL;
}

static PyObject *transfer_exception(TransferObject *self, PyObject *const *arguments,
                                    Py_ssize_t count, PyObject *keywords)
{
    if (!await_done(self, arguments, count, keywords))
        return NULL;
    acknowledge(self);
    return has_failed(self) ? make_exception(self) : Py_NewRef(Py_None);
}

static PyObject *transfer_done(TransferObject *self, PyObject *unused)
{
    if (see_done(self))
        Py_RETURN_TRUE;
    if (!check_not_inherited(self->engine->context))
        return NULL;
    mesh_transfer_leave_unattended(self->transfer);
    Py_RETURN_FALSE;
}

static PyObject *transfer_cancel(TransferObject *self, PyObject *unused)
{
    bool is_fetched = self->undoer && is_done(self) && !has_failed(self);
    if (!is_fetched && (is_receive(self) ? self->is_seen : is_done(self))) {
        acknowledge(self);
        Py_RETURN_FALSE;
    }
    if (!check_not_inherited(self->engine->context))
        return NULL;
    if (is_fetched)
        return undo_fetch(self);
    if (self->role == ROLE_MOVE)
        return PyBool_FromLong(mesh_transfer_cancel(self->transfer));
    if (self->role == ROLE_JOIN)
        return PyBool_FromLong(mesh_join_cancel(self->transfer));
    if (is_receive(self))
        return PyBool_FromLong(mesh_inbox_cancel(self->transfer));
    /* The call may finish the future, which drops its own reference. */
    PyObject *canceller = Py_NewRef(self->canceller);
    PyObject *in_time = PyObject_CallNoArgs(canceller);
    Py_DECREF(canceller);
    return in_time;
}

static PyObject *transfer_array(TransferObject *self, PyObject *arguments, PyObject *keywords)
{
    PyErr_SetString(PyExc_TypeError, "a Transfer is not its result; use .wait()");
    return NULL;
}

static PyObject *transfer_imm_data(TransferObject *self, PyObject *unused)
{
    if (self->role == ROLE_RECEIVE_RESULT && !see_done(self)) {
        PyErr_SetString(PyExc_ValueError, "no immediate has arrived yet; call wait() first");
        return NULL;
    }
    if (self->role == ROLE_RECEIVE_RESULT &&
        (has_failed(self) || self->transfer->am->header.kind == MESH_AM_IMMEDIATE))
        return outcome_of(self);
    PyErr_SetString(PyExc_TypeError, "only the transfer that imm_recv returns has imm_data");
    return NULL;
}

static PyObject *transfer_uses_memory(TransferObject *self, void *unused)
{
    if (is_done(self))
        Py_RETURN_FALSE;
    if (self->role == ROLE_JOIN)
        return PyBool_FromLong(mesh_join_has_parts_left(self->transfer));
    return PyBool_FromLong(self->role == ROLE_MOVE ? mesh_transfer_uses_memory(self->transfer)
                                                   : self->uses_memory);
}

static PyObject *transfer_is_receive(TransferObject *self, void *unused)
{
    return PyBool_FromLong(is_receive(self) || self->role == ROLE_RECEIVE_FUTURE);
}

static PyObject *transfer_add_done_callback(TransferObject *self, PyObject *callback)
{
    return PyObject_CallMethod(self->engine->completions, "add_callback", "OO", self, callback);
}

static PyObject *transfer_await(TransferObject *self)
{
    return PyObject_CallMethod(self->engine->completions, "iterate", "O", self);
}

static PyObject *transfer_send(TransferObject *self, PyObject *unused)
{
    return PyObject_CallMethod(self->engine->completions, "step", "O", self);
}

static PyObject *transfer_throw(TransferObject *self, PyObject *error)
{
    return PyObject_CallMethod(self->engine->completions, "step", "OO", self, error);
}

static PyObject *transfer_path(TransferObject *self, void *unused)
{
    const char *path = self->transfer && is_done(self) ? self->transfer->path : NULL;
    return path ? PyUnicode_FromString(path) : Py_NewRef(Py_None);
}

static PyObject *transfer_nbytes(TransferObject *self, void *unused)
{
    if (!see_done(self))
        Py_RETURN_NONE;
    if (self->role == ROLE_RECEIVE || self->role == ROLE_RECEIVE_FUTURE)
        return has_failed(self) ? PyLong_FromLong(0) : outcome_of(self);
    return PyLong_FromUnsignedLongLong(self->nbytes);
}

static PyObject *transfer_set_nbytes(TransferObject *self, PyObject *arguments)
{
    unsigned long long nbytes;
    if (!PyArg_ParseTuple(arguments, "K", &nbytes))
        return NULL;
    self->nbytes = nbytes;
    Py_RETURN_NONE;
}

static PyObject *transfer_duration(TransferObject *self, void *unused)
{
    if (!is_done(self))
        Py_RETURN_NONE;
    const struct mesh_transfer *transfer = self->transfer;
    uint64_t duration = transfer ? transfer->ended_at - transfer->submitted_at : 0;
    return PyFloat_FromDouble((double)duration / MESH_SECOND);
}

static PyObject *transfer_repr(TransferObject *self)
{
    if (!is_done(self) || !has_failed(self))
        return PyUnicode_FromString(is_done(self) ? "<Transfer done>" : "<Transfer pending>");
    PyObject *exception = make_exception(self);
    PyObject *text = exception ? PyUnicode_FromFormat("<Transfer failed: %S>", exception) : NULL;
    Py_XDECREF(exception);
    return text;
}

static PyMethodDef methods[] = {
    MESH_METHOD("wait", transfer_wait, METH_FASTCALL | METH_KEYWORDS, DOC_TRANSFER_WAIT),
    MESH_METHOD("exception", transfer_exception, METH_FASTCALL | METH_KEYWORDS,
                DOC_TRANSFER_EXCEPTION),
    MESH_METHOD("done", transfer_done, METH_NOARGS, DOC_TRANSFER_DONE),
    MESH_METHOD("cancel", transfer_cancel, METH_NOARGS, DOC_TRANSFER_CANCEL),
    MESH_METHOD("add_done_callback", transfer_add_done_callback, METH_O,
                DOC_TRANSFER_ADD_DONE_CALLBACK),
    MESH_METHOD("__array__", transfer_array, METH_VARARGS | METH_KEYWORDS),
    MESH_METHOD("imm_data", transfer_imm_data, METH_NOARGS, DOC_TRANSFER_IMM_DATA),
    MESH_METHOD("send", transfer_send, METH_O, "For asyncio, which runs it as a coroutine."),
    MESH_METHOD("throw", transfer_throw, METH_O, "For asyncio, which runs it as a coroutine."),
    MESH_METHOD("close", transfer_cancel, METH_NOARGS, "For asyncio; the same as `cancel`."),
    MESH_METHOD("_finish", transfer_finish, METH_VARARGS),
    MESH_METHOD("_set_nbytes", transfer_set_nbytes, METH_VARARGS),
    MESH_METHOD("_end_claim", transfer_end_claim, METH_O),
    MESH_METHOD("_fetch_rts", transfer_fetch_rts, METH_NOARGS),
    MESH_METHOD("_pass_claim", transfer_pass_claim, METH_NOARGS),
    MESH_METHOD("_listen", transfer_listen, METH_O),
    MESH_METHOD("_unlisten", transfer_unlisten, METH_O),
    {0},
};

static PyGetSetDef fields[] = {
    MESH_GETTER("path", transfer_path, DOC_TRANSFER_PATH),
    MESH_GETTER("nbytes", transfer_nbytes, DOC_TRANSFER_NBYTES),
    MESH_GETTER("duration", transfer_duration, DOC_TRANSFER_DURATION),
    MESH_GETTER("_peers", transfer_peers),
    MESH_GETTER("_uses_memory", transfer_uses_memory),
    MESH_GETTER("_is_receive", transfer_is_receive),
    MESH_GETTER("_rts", transfer_rts),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, DOC_TRANSFER},
    {Py_tp_dealloc, transfer_dealloc},
    {Py_tp_traverse, transfer_traverse},
    {Py_tp_repr, transfer_repr},
    {Py_tp_methods, methods},
    {Py_tp_getset, fields},
    {Py_am_await, transfer_await},
    {0},
};

PyType_Spec transfer_spec = {"meshrdma.Transfer", sizeof(TransferObject), 0,
                             MESH_INTERNAL_TYPE | Py_TPFLAGS_HAVE_GC, slots};
