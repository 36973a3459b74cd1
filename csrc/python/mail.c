/* The engine's methods for sending and receiving letters. */
#include "python/submission.h"

static PyTypeObject *notification_type;

bool add_notification_type(PyObject *module)
{
    static PyStructSequence_Field fields[] = {
        {"peer", "The alias of the agent that sent it."},
        {"payload", "Its bytes."},
        {0},
    };
    static PyStructSequence_Desc description = {
        "meshrdma.Notification", "What a peer sent with `notify`.", fields, MR_COUNT(fields) - 1};
    notification_type = PyStructSequence_NewType(&description);
    return notification_type && !PyModule_AddType(module, notification_type);
}

PyObject *open_letter(const struct mr_letter *letter)
{
    switch (letter->envelope.kind) {
    case MR_LETTER_IMMEDIATE:
        return PyLong_FromLongLong(letter->envelope.number);
    case MR_LETTER_MESSAGE:
        return PyLong_FromUnsignedLongLong(letter->envelope.size);
    }
    PyObject *payload = PyBytes_FromStringAndSize(letter->payload, letter->length);
    if (letter->envelope.kind != MR_LETTER_NOTIFICATION)
        return payload;
    return PyObject_CallFunction((PyObject *)notification_type, "((sN))", letter->sender->alias,
                                 payload);
}

/* (peer, letter, deadline, is_reported) */
PyObject *engine_post(EngineObject *self, PyObject *arguments)
{
    PyObject *peer, *letter, *deadline;
    int is_reported;
    struct submission work;
    if (!PyArg_ParseTuple(arguments, "O!O!Op", peer_type, &peer, &PyTuple_Type, &letter, &deadline,
                          &is_reported) ||
        !begin_submission(&work, self, MR_READ, 0, 0, (PyObject *[]){letter, Py_None, deadline}))
        return NULL;
    work.peer = peer_of(peer);
    work.is_internal = !is_reported;
    return finish_submission(&work, PLANNED);
}

/* (kind, sender, deadline[, ticket, buffer, capacity, keeper, claims]) */
PyObject *engine_receive(EngineObject *self, PyObject *arguments)
{
    unsigned kind;
    const char *sender;
    uint64_t deadline;
    long long ticket = 0;
    unsigned long long buffer = 0, capacity = 0;
    PyObject *keeper = NULL;
    int claims = false;
    if (!PyArg_ParseTuple(arguments, "IsO&|LKKOp", &kind, &sender, to_deadline, &deadline, &ticket,
                          &buffer, &capacity, &keeper, &claims))
        return NULL;
    /* These have nowhere to put their letter but the Transfer itself. */
    bool is_only_result = kind == MR_LETTER_NOTIFICATION || kind == MR_LETTER_IMMEDIATE;
    TransferObject *receiver = new_idle_transfer(self, is_only_result ? COLLECTS : RECEIVES);
    if (receiver) {
        receiver->keepers = Py_XNewRef(keeper);
        receiver->transfer->deadline = deadline;
        receiver->transfer->claims = claims;
        mr_inbox_receive(receiver->transfer, (struct mr_address){kind, sender, ticket},
                         (char *)(uintptr_t)buffer, capacity);
    }
    return (PyObject *)receiver;
}

/* These four are for a receiver that claims, and that has been seen to be done. */

PyObject *transfer_ticket(TransferObject *self, void *unused)
{
    const struct mr_letter *letter = self->role == RECEIVES ? self->transfer->letter : NULL;
    if (!letter || !letter->envelope.number)
        Py_RETURN_NONE;
    uint64_t expires = letter->envelope.expires;
    return Py_BuildValue(
        "KLNN", (unsigned long long)letter->sender->id, (long long)letter->envelope.number,
        expires == MR_NEVER ? Py_NewRef(Py_None) : PyFloat_FromDouble((double)expires / MR_SECOND),
        PyLong_FromVoidPtr(letter->fetched));
}

/* Gives a ticket room for its bytes, which the caller must fill. 0 if the letter needs none. */
PyObject *transfer_copy_ticket(TransferObject *self, PyObject *unused)
{
    struct mr_letter *letter = self->role == RECEIVES ? self->transfer->letter : NULL;
    if (!letter || !letter->envelope.number || letter->fetched)
        return PyLong_FromLong(0);
    letter->fetched = malloc(letter->envelope.size);
    return letter->fetched ? PyLong_FromVoidPtr(letter->fetched) : PyErr_NoMemory();
}

PyObject *transfer_end_claim(TransferObject *self, PyObject *gives_back)
{
    if (self->role == RECEIVES)
        mr_inbox_end_claim(self->transfer,
                           gives_back == Py_True ? MR_CLAIM_GIVE_BACK : MR_CLAIM_KEEP, NULL);
    Py_RETURN_NONE;
}

/* The successor has the same buffer, which the caller keeps alive. */
PyObject *transfer_pass_claim(TransferObject *self, PyObject *unused)
{
    TransferObject *successor = new_idle_transfer(self->engine, RECEIVES);
    if (!successor)
        return NULL;
    successor->transfer->claims = true;
    if (self->role == RECEIVES &&
        mr_inbox_end_claim(self->transfer, MR_CLAIM_NEXT, successor->transfer))
        return (PyObject *)successor;
    mr_transfer_finish(successor->transfer);
    Py_DECREF(successor);
    Py_RETURN_NONE;
}

PyObject *engine_unread(EngineObject *self, PyObject *unused)
{
    struct mr_inbox *inbox = &self->engine->inbox;
    unsigned long long bytes = 0;
    pthread_mutex_lock(&inbox->lock);
    for (int kind = 0; kind < MR_LETTER_KINDS; kind++)
        bytes += inbox->unread[kind];
    unsigned long long refused = inbox->refused;
    pthread_mutex_unlock(&inbox->lock);
    return Py_BuildValue("KK", bytes, refused);
}

PyObject *engine_poll_notifications(EngineObject *self, PyObject *unused)
{
    PyObject *list = check_running(self->engine) ? PyList_New(0) : NULL;
    if (!list)
        return NULL;
    struct mr_list letters;
    mr_inbox_take_notifications(&self->engine->inbox, &letters);
    MR_LIST_EACH (struct mr_letter, letter, &letters, node) {
        PyObject *notification = list ? open_letter(letter) : NULL;
        mr_letter_free(letter);
        if (!notification || PyList_Append(list, notification))
            Py_CLEAR(list);
        Py_XDECREF(notification);
    }
    return list;
}

PyObject *engine_awaits_mail(EngineObject *self, PyObject *arguments)
{
    const char *sender;
    if (!PyArg_ParseTuple(arguments, "s", &sender))
        return NULL;
    return PyBool_FromLong(mr_inbox_is_awaited(&self->engine->inbox, sender));
}

/* (sender, exception). Without a sender, the whole inbox ends. */
PyObject *engine_fail_receivers(EngineObject *self, PyObject *arguments)
{
    const char *sender;
    PyObject *exception;
    struct mr_error error;
    if (!PyArg_ParseTuple(arguments, "zO", &sender, &exception) || !error_from(exception, &error))
        return NULL;
    if (sender)
        mr_inbox_fail_receivers(&self->engine->inbox, sender, &error);
    else
        mr_inbox_end(&self->engine->inbox, &error);
    Py_RETURN_NONE;
}
