#include "python/join.h"

#include "engine/join.h"
#include "python/arguments.h"
#include "python/errors.h"
#include "python/peer.h"
#include "python/submit_common.h"
#include "python/transfer_lifetime.h"

/* Cancelling a join and taking its result both recurse into the joins among its parts. */
enum { MAX_DEPTH = 100 };

static bool check_part(EngineObject *engine, TransferObject *part)
{
    const char *fault = NULL;
    if (part->engine != engine)
        fault = "a transfer of another agent cannot be joined";
    else if (is_receive(part) || part->role == ROLE_RECEIVE_FUTURE)
        fault = "a receive cannot be joined, since it takes its message only when you look at it; "
                "use meshrdma.wait";
    else if (part->role == ROLE_JOIN && part->depth == MAX_DEPTH)
        fault = "joins are nested more than 100 deep; join all the transfers in one list";
    if (fault)
        PyErr_SetString(PyExc_ValueError, fault);
    return !fault;
}

static bool add_peers(PyObject *peers, TransferObject *transfer)
{
    if (transfer->role != ROLE_JOIN)
        return !transfer->recipient || !PySet_Add(peers, transfer->recipient);
    PyObject *same = PyNumber_InPlaceOr(peers, transfer->recipient);
    Py_XDECREF(same);
    return same;
}

PyObject *transfer_peers(TransferObject *self, void *unused)
{
    PyObject *peers = PySet_New(NULL);
    if (peers && !add_peers(peers, self))
        Py_CLEAR(peers);
    return peers;
}

/* Gives the join's object all that it needs of its parts. */
static bool describe(TransferObject *self, PyObject *parts)
{
    self->parts = Py_NewRef(parts);
    self->depth = 1;
    self->has_futures = self->is_acknowledged = false;
    if (!(self->recipient = PySet_New(NULL)))
        return false;
    for (Py_ssize_t i = 0; i < part_count(self); i++) {
        TransferObject *part = part_at(self, i);
        if (!Py_IS_TYPE((PyObject *)part, transfer_type)) {
            PyErr_SetString(PyExc_TypeError, "expected a Transfer");
            return false;
        }
        if (!check_part(self->engine, part) || !add_peers(self->recipient, part))
            return false;
        self->nbytes += part->nbytes;
        self->has_futures |= needs_event_loop(part);
        if (part->role == ROLE_JOIN)
            self->depth = MESH_MAX(self->depth, part->depth + 1);
    }
    return true;
}

static struct mesh_transfer *new_notification(PyObject *peer, PyObject *am)
{
    struct mesh_transfer *notification = peer_of(peer) ? mesh_transfer_new(NULL) : NULL;
    if (!notification)
        return PyErr_Occurred() ? NULL : (void *)PyErr_NoMemory();
    mesh_plan_init(&notification->plan, MESH_READ, 0, 0, NULL);
    if ((notification->am = am_from(am)))
        return notification;
    mesh_transfer_unref(notification);
    return NULL;
}

static void add_part(TransferObject *self, TransferObject *part)
{
    struct mesh_map *joined = &self->engine->joined_futures;
    if (is_future(part) && !mesh_map_get(joined, (uintptr_t)part->transfer))
        mesh_map_add(joined, (uintptr_t)part->transfer, part);
    mesh_join_add_part(self->transfer, part->transfer);
}

/* All that can fail comes first, so that a failure leaves the parts alone. */
static bool start(TransferObject *self, PyObject *peers, PyObject *am, uint64_t deadline)
{
    Py_ssize_t wanted = Py_SIZE(peers), made = 0;
    /* The transfer's `recipient` points into one of these, for as long as the object lives. */
    for (Py_ssize_t i = 0; i < wanted; i++)
        if (PySet_Add(self->recipient, PyTuple_GetItem(peers, i)))
            return false;
    struct mesh_transfer **notifications = calloc((size_t)wanted + 1, sizeof *notifications);
    while (notifications && made < wanted &&
           (notifications[made] = new_notification(PyTuple_GetItem(peers, made), am)))
        made++;
    bool ok = notifications && made == wanted &&
              mesh_join_init(self->transfer, (size_t)(part_count(self) + wanted));
    for (Py_ssize_t i = 0; ok && i < part_count(self); i++)
        add_part(self, part_at(self, i));
    for (Py_ssize_t i = 0; i < made; i++) {
        if (ok)
            mesh_join_add_notification(self->transfer, peer_of(PyTuple_GetItem(peers, i)),
                                       notifications[i]);
        else
            mesh_transfer_unref(notifications[i]);
    }
    free(notifications);
    if (ok) {
        self->transfer->deadline = deadline;
        mesh_join_start(self->transfer);
    } else if (!PyErr_Occurred()) {
        PyErr_NoMemory();
    }
    return ok;
}

/* Arguments: parts, peers, am, deadline. Each of the peers is sent `am`. */
PyObject *engine_join(EngineObject *self, PyObject *arguments)
{
    PyObject *parts, *peers, *am;
    uint64_t deadline;
    if (!PyArg_ParseTuple(arguments, "O!O!OO&", &PyTuple_Type, &parts, &PyTuple_Type, &peers, &am,
                          to_deadline, &deadline))
        return NULL;
    TransferObject *join = new_peerless_transfer(self, ROLE_JOIN);
    if (join && !(describe(join, parts) && start(join, peers, am, deadline))) {
        mesh_transfer_finish(join->transfer);
        Py_CLEAR(join);
    }
    return (PyObject *)join;
}

void cancel_unwanted(EngineObject *engine, uint64_t cookie)
{
    TransferObject *future = mesh_map_get(&engine->joined_futures, cookie);
    /* The event may be that of an earlier future at the same address. */
    if (!future || is_done(future) || !atomic_load(&future->transfer->is_unwanted))
        return;
    /* The call may finish the future, which drops its own reference. */
    PyObject *canceller = Py_NewRef(future->canceller);
    PyObject *in_time = PyObject_CallNoArgs(canceller);
    if (!in_time)
        PyErr_WriteUnraisable(canceller);
    Py_XDECREF(in_time);
    Py_DECREF(canceller);
}
