#include "python/submit_common.h"

#include "engine/submit.h"
#include "link/lease_use.h"
#include "plan/footprint.h"
#include "plan/overlap.h"
#include "python/arguments.h"
#include "python/cuda.h"
#include "python/errors.h"
#include "python/lazy_gil.h"
#include "python/lease.h"
#include "python/regions.h"
#include "python/transfer_lifetime.h"

struct mesh_am *am_from(PyObject *tuple)
{
    unsigned kind;
    long long number;
    unsigned long long size;
    PyObject *exporter;
    Py_buffer payload;
    if (!PyArg_ParseTuple(tuple, "ILKO", &kind, &number, &size, &exporter) ||
        PyObject_GetBuffer(exporter, &payload, PyBUF_SIMPLE))
        return NULL;
    struct mesh_am *am = NULL;
    if (kind >= MESH_AM_KINDS || payload.len > MESH_MAX_PAYLOAD)
        PyErr_SetString(PyExc_ValueError, "no such active message can be sent");
    else if (!(am = mesh_am_new((struct mesh_am_header){kind, number, size, MESH_NEVER},
                                payload.buf, (uint32_t)payload.len)))
        PyErr_NoMemory();
    PyBuffer_Release(&payload);
    return am;
}

static bool take_options(struct submission *work, PyObject *const *options)
{
    PyObject *am = options[OPTION_AM];
    work->stream = options[OPTION_STREAM];
    if (options[OPTION_LEASE] != Py_None) {
        struct mesh_lease_id id;
        if (!lease_id_from(options[OPTION_LEASE], &id))
            return false;
        work->transfer->lease = mesh_lease_use_new(id);
    }
    return to_deadline(options[OPTION_DEADLINE], &work->transfer->deadline) &&
           (am == Py_None || (work->transfer->am = am_from(am)));
}

bool begin_submission(struct submission *work, EngineObject *engine, enum mesh_op op, size_t pieces,
                      size_t pairs, PyObject *const *options)
{
    if (!check_running(engine->context))
        return false;
    work->engine = engine;
    work->peer = NULL;
    work->recipient = NULL;
    work->stream = Py_None;
    work->handles = &work->first_handles;
    work->handle_count = 0;
    work->handle_capacity = pairs;
    work->has_tensors = false;
    work->is_internal = false;
    if (!(work->transfer = new_transfer()))
        return PyErr_NoMemory();
    if (!mesh_plan_init(&work->transfer->plan, op, pieces, pairs, &work->error))
        raise_error(&work->error);
    else if (!options || take_options(work, options))
        return true;
    mesh_transfer_unref(work->transfer);
    return false;
}

static enum outcome refuse_moved(struct submission *work, const struct mesh_region *region)
{
    mesh_fail(&work->error, MESH_STALE_REGION,
              "the tensor of local region '%s' has been given other memory; register it again",
              region->name);
    return REFUSED;
}

static enum outcome check_tracked(struct submission *work)
{
    for (size_t i = 0; i < work->handle_count; i++) {
        LocalRegionObject *handle = (LocalRegionObject *)work->handles[i].local;
        int has_moved = tensor_has_moved(handle);
        if (has_moved)
            return has_moved > 0 ? refuse_moved(work, handle->region) : RAISED;
    }
    return PLANNED;
}

static enum outcome check_mappings(struct submission *work)
{
    const struct mesh_region *remapped = mesh_footprint_avoid_remapped(&work->transfer->plan);
    return remapped ? refuse_moved(work, remapped) : PLANNED;
}

static enum outcome check_plan(struct submission *work)
{
    if (work->engine->is_closing && !work->is_internal) {
        mesh_fail(&work->error, MESH_OTHER, "the agent has been shut down");
        return REFUSED;
    }
    if (mesh_overlap_check(&work->transfer->plan, &work->error))
        return PLANNED;
    PyErr_Format(PyExc_ValueError, "%s", work->error.message);
    return RAISED;
}

static bool needs_cuda_events(const struct submission *work)
{
    return work->stream != Py_None || work->transfer->plan.gpus;
}

static PyObject *wrap(struct submission *work, struct mesh_transfer *transfer)
{
    TransferObject *self = wrap_transfer(work->engine, transfer);
    if (self) {
        self->nbytes = transfer ? transfer->plan.bytes : 0;
        self->recipient = Py_XNewRef(work->recipient);
    }
    return (PyObject *)self;
}

static PyObject *start(struct submission *work, enum outcome outcome)
{
    struct mesh_transfer *transfer = work->transfer;
    if (outcome == PLANNED && work->has_tensors)
        outcome = check_tracked(work);
    if (outcome == PLANNED && transfer->plan.gpus)
        outcome = check_mappings(work);
    if (outcome == PLANNED)
        outcome = check_plan(work);
    if (outcome == PLANNED && needs_cuda_events(work) &&
        !record_on_streams(work->stream, transfer->plan.gpus, &transfer->cuda_events))
        outcome = RAISED;
    if (outcome == PLANNED && work->peer) {
        transfer->is_delivery = transfer->am ? transfer->am->header.kind != MESH_AM_RNDV_CANCEL
                                             : transfer->plan.op == MESH_WRITE;
        transfer->recipient = work->is_internal ? NULL : work->peer->alias;
        struct lazy_gil gil = {{lazy_gil_release}, NULL};
        bool started = mesh_transfer_start(work->transfer, work->peer, &gil.caller, &work->error);
        lazy_gil_restore(&gil);
        if (started)
            return wrap(work, transfer);
        outcome = REFUSED;
    }
    bool lacks_recipient = outcome == PLANNED && (transfer->am || transfer->lease);
    mesh_transfer_unref(work->transfer);
    if (outcome == NOT_PLAIN || lacks_recipient)
        Py_RETURN_NONE;
    if (outcome == PLANNED)
        return wrap(work, NULL);
    return outcome == REFUSED ? raise_error(&work->error) : NULL;
}

PyObject *finish_submission(struct submission *work, enum outcome outcome)
{
    /* Asking a tensor or a stream runs Python code, which could free the plan's regions. */
    size_t kept = work->has_tensors || needs_cuda_events(work) ? work->handle_count : 0;
    for (size_t i = 0; i < kept; i++) {
        Py_INCREF(work->handles[i].local);
        Py_INCREF(work->handles[i].remote);
    }
    /* Starting may release the GIL, and another thread may then drop the handles. */
    Py_XINCREF(work->recipient);
    PyObject *transfer = start(work, outcome);
    Py_XDECREF(work->recipient);
    for (size_t i = 0; i < kept; i++) {
        Py_DECREF(work->handles[i].local);
        Py_DECREF(work->handles[i].remote);
    }
    if (work->handles != &work->first_handles)
        free(work->handles);
    return transfer;
}

enum outcome select_remote(struct submission *work, PyObject *handle, struct mesh_remote **remote)
{
    if (!handle || !Py_IS_TYPE(handle, remote_region_type))
        return NOT_PLAIN;
    *remote = ((RemoteRegionObject *)handle)->remote;
    struct mesh_peer *peer = (*remote)->peer;
    if (peer->context != work->engine->context)
        return NOT_PLAIN;
    if (work->peer && work->peer != peer) {
        mesh_fail(&work->error, MESH_STALE_REGION,
                  "the batch mixes handles from before and after peer '%s' restarted; "
                  "call get_handle again",
                  peer->alias);
        return REFUSED;
    }
    work->peer = peer;
    work->recipient = ((RemoteRegionObject *)handle)->peer;
    return PLANNED;
}

bool view_integers(PyObject *array, Py_buffer *view)
{
    if (!PyObject_CheckBuffer(array))
        return false;
    if (PyObject_GetBuffer(array, view, PyBUF_ND | PyBUF_FORMAT)) {
        /* It may not be contiguous, for instance. The agent's conversion reports any real fault. */
        PyErr_Clear();
        return false;
    }
    if (view->ndim == 1 && view->itemsize == sizeof(int64_t) &&
        (!strcmp(view->format, "l") || !strcmp(view->format, "q")) &&
        (uintptr_t)view->buf % _Alignof(int64_t) == 0)
        return true;
    PyBuffer_Release(view);
    return false;
}
