#include "python/messaging.h"

#include "engine/inbox.h"
#include "python/arguments.h"
#include "python/docstrings.h"
#include "python/errors.h"
#include "python/link.h"
#include "python/peer.h"
#include "python/submit_common.h"
#include "python/transfer_lifetime.h"

static PyTypeObject *notification_type;

bool add_notification_type(PyObject *module)
{
    static PyStructSequence_Field fields[] = {
        {"peer", DOC_NOTIFICATION_PEER},
        {"payload", DOC_NOTIFICATION_PAYLOAD},
        {0},
    };
    static PyStructSequence_Desc description = {"meshrdma.Notification", DOC_NOTIFICATION, fields,
                                                MESH_COUNT(fields) - 1};
    notification_type = PyStructSequence_NewType(&description);
    return notification_type && !PyModule_AddType(module, notification_type);
}

PyObject *result_of_am(const struct mesh_am *am)
{
    switch (am->header.kind) {
    case MESH_AM_IMMEDIATE:
        return PyLong_FromLongLong(am->header.number);
    case MESH_AM_MESSAGE:
        return PyLong_FromUnsignedLongLong(am->header.size);
    }
    PyObject *payload = PyBytes_FromStringAndSize(am->payload, am->length);
    if (am->header.kind != MESH_AM_NOTIFICATION)
        return payload;
    PyObject *peer = payload ? PyUnicode_FromString(am->sender->alias) : NULL;
    PyObject *notification = peer ? PyStructSequence_New(notification_type) : NULL;
    if (notification) {
        PyStructSequence_SetItem(notification, 0, peer);
        PyStructSequence_SetItem(notification, 1, payload);
    } else {
        Py_XDECREF(peer);
        Py_XDECREF(payload);
    }
    return notification;
}

/* Arguments: peer, am, deadline, is_reported[, stream, lease]. With a lease, `am` may be None. */
PyObject *engine_post(EngineObject *self, PyObject *arguments)
{
    PyObject *peer, *am, *deadline, *stream = Py_None, *lease = Py_None;
    int is_reported;
    struct submission work;
    if (!PyArg_ParseTuple(arguments, "O!OOp|OO", peer_type, &peer, &am, &deadline, &is_reported,
                          &stream, &lease) ||
        !begin_submission(&work, self, MESH_READ, 0, 0,
                          (PyObject *[]){am, stream, deadline, lease}))
        return NULL;
    work.peer = peer_of(peer);
    work.recipient = peer;
    work.is_internal = !is_reported;
    return finish_submission(&work, PLANNED);
}

/* Arguments: the Peer, its Link, payload. */
PyObject *engine_notify(EngineObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 3)
        return wrong_count();
    struct mesh_peer *peer = peer_of(arguments[0]);
    struct mesh_link *link = peer ? link_of(arguments[1]) : NULL;
    PyObject *payload = arguments[2];
    if (!link)
        return NULL;
    if (atomic_load(&link->failed) || !PyBytes_CheckExact(payload) ||
        Py_SIZE(payload) > MESH_MAX_PAYLOAD)
        Py_RETURN_NONE;
    struct submission work;
    if (!begin_submission(&work, self, MESH_READ, 0, 0, NULL))
        return NULL;
    work.peer = peer;
    work.recipient = arguments[0];
    uint32_t length = (uint32_t)Py_SIZE(payload);
    struct mesh_am_header header = {MESH_AM_NOTIFICATION, 0, length, MESH_NEVER};
    if (!(work.transfer->am = mesh_am_new(header, PyBytes_AsString(payload), length)))
        PyErr_NoMemory();
    return finish_submission(&work, work.transfer->am ? PLANNED : RAISED);
}

PyObject *engine_next_notification(EngineObject *self, PyObject *seconds)
{
    uint64_t deadline;
    TransferObject *receive =
        to_deadline(seconds, &deadline) ? new_peerless_transfer(self, ROLE_RECEIVE_RESULT) : NULL;
    if (receive) {
        receive->transfer->deadline = deadline;
        mesh_inbox_receive(receive->transfer, (struct mesh_match_key){.kind = MESH_AM_NOTIFICATION},
                           NULL, 0);
    }
    return (PyObject *)receive;
}

/* Arguments: kind, sender, deadline[, rts_id, buffer, capacity, keeper, claims]. */
PyObject *engine_receive(EngineObject *self, PyObject *arguments)
{
    unsigned kind;
    const char *sender;
    uint64_t deadline;
    long long rts_id = 0;
    unsigned long long buffer = 0, capacity = 0;
    PyObject *keeper = NULL;
    int claims = false;
    if (!PyArg_ParseTuple(arguments, "IsO&|LKKOp", &kind, &sender, to_deadline, &deadline, &rts_id,
                          &buffer, &capacity, &keeper, &claims))
        return NULL;
    /* An immediate has no buffer, so the Transfer's result is its only copy. */
    bool is_only_result = kind == MESH_AM_IMMEDIATE;
    TransferObject *receive =
        new_peerless_transfer(self, is_only_result ? ROLE_RECEIVE_RESULT : ROLE_RECEIVE);
    if (receive) {
        receive->keepalive = Py_XNewRef(keeper);
        receive->transfer->deadline = deadline;
        receive->transfer->claims = claims;
        mesh_inbox_receive(receive->transfer, (struct mesh_match_key){kind, sender, rts_id},
                           (char *)(uintptr_t)buffer, capacity);
    }
    return (PyObject *)receive;
}

/* Returns null unless this is a receive that has an RTS. */
static struct mesh_am *rts_of(TransferObject *self)
{
    struct mesh_am *am = self->role == ROLE_RECEIVE ? self->transfer->am : NULL;
    return am && am->header.number ? am : NULL;
}

/* The next four are for a receive that claims, and that has been seen to be done. */

PyObject *transfer_rts(TransferObject *self, void *unused)
{
    const struct mesh_am *am = rts_of(self);
    if (!am)
        Py_RETURN_NONE;
    uint64_t expires = am->header.expires;
    return Py_BuildValue("KLNN", (unsigned long long)am->sender->id, (long long)am->header.number,
                         expires == MESH_NEVER ? Py_NewRef(Py_None)
                                               : PyFloat_FromDouble((double)expires / MESH_SECOND),
                         PyLong_FromVoidPtr(am->fetched));
}

/* Allocates room for the bytes of an RTS, which the caller must fill. Returns the address, or 0 if
 * the message needs no room. */
PyObject *transfer_fetch_rts(TransferObject *self, PyObject *unused)
{
    struct mesh_am *am = rts_of(self);
    if (!am || am->fetched)
        return PyLong_FromLong(0);
    am->fetched = malloc(am->header.size);
    return am->fetched ? PyLong_FromVoidPtr(am->fetched) : PyErr_NoMemory();
}

PyObject *transfer_end_claim(TransferObject *self, PyObject *gives_back)
{
    if (self->role == ROLE_RECEIVE)
        mesh_inbox_end_claim(self->transfer,
                             gives_back == Py_True ? MESH_CLAIM_GIVE_BACK : MESH_CLAIM_KEEP, NULL);
    Py_RETURN_NONE;
}

/* The successor has the same buffer, which the caller keeps alive. */
PyObject *transfer_pass_claim(TransferObject *self, PyObject *unused)
{
    TransferObject *successor = new_peerless_transfer(self->engine, ROLE_RECEIVE);
    if (!successor)
        return NULL;
    successor->transfer->claims = true;
    if (self->role == ROLE_RECEIVE &&
        mesh_inbox_end_claim(self->transfer, MESH_CLAIM_NEXT, successor->transfer))
        return (PyObject *)successor;
    mesh_transfer_finish(successor->transfer);
    Py_DECREF(successor);
    Py_RETURN_NONE;
}

PyObject *engine_unread(EngineObject *self, PyObject *unused)
{
    struct mesh_inbox *inbox = self->context->inbox;
    unsigned long long bytes = 0;
    pthread_mutex_lock(&inbox->lock);
    for (int kind = 0; kind < MESH_AM_KINDS; kind++)
        bytes += inbox->queues.unread[kind];
    unsigned long long refused = inbox->refused;
    pthread_mutex_unlock(&inbox->lock);
    return Py_BuildValue("KK", bytes, refused);
}

PyObject *engine_poll_notifications(EngineObject *self, PyObject *unused)
{
    PyObject *list = check_running(self->context) ? PyList_New(0) : NULL;
    if (!list)
        return NULL;
    struct mesh_list ams;
    mesh_dialogue_end(&self->context->dialogue);
    mesh_inbox_take_notifications(self->context->inbox, &ams);
    MESH_LIST_EACH(struct mesh_am, am, &ams, node)
    {
        if (list)
            mesh_python_append(&list, result_of_am(am));
        mesh_am_free(am);
    }
    return list;
}

PyObject *engine_has_receives(EngineObject *self, PyObject *arguments)
{
    const char *sender;
    if (!PyArg_ParseTuple(arguments, "s", &sender))
        return NULL;
    return PyBool_FromLong(mesh_inbox_is_awaited(self->context->inbox, sender));
}

/* Arguments: sender, exception. If the sender is None, the whole inbox ends. */
PyObject *engine_fail_receives(EngineObject *self, PyObject *arguments)
{
    const char *sender;
    PyObject *exception;
    struct mesh_error error;
    if (!PyArg_ParseTuple(arguments, "zO", &sender, &exception) || !error_from(exception, &error))
        return NULL;
    if (sender)
        mesh_inbox_fail_receives(self->context->inbox, sender, &error);
    else
        mesh_inbox_end(self->context->inbox, &error);
    Py_RETURN_NONE;
}
