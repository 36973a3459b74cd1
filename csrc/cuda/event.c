#include "cuda/event.h"

#include <stdlib.h>

enum { LAST_DEFAULT_STREAM = 2 }; /* null, legacy and per-thread */

/* Leaves `*context` null for a default stream of a thread without a context, which has queued
 * nothing. */
static bool context_of(uintptr_t stream, unsigned gpu, cu_context *context,
                       struct mesh_error *error)
{
    bool is_default = stream <= LAST_DEFAULT_STREAM;
    if (!is_default || !gpu) {
        if (!mesh_cuda_load(error))
            return false;
        cu_enum result = mesh_cuda.cuStreamGetCtx((cu_stream)stream, context);
        return (is_default && result == MESH_CUDA_ERROR_INVALID_CONTEXT) ||
               mesh_cuda_check(result, "cuStreamGetCtx", error);
    }
    const struct mesh_gpu *facts = mesh_gpu_push(gpu, error);
    if (facts) {
        *context = facts->context;
        mesh_cuda_pop();
    }
    return facts;
}

static bool record(struct mesh_cuda_event *entry, cu_stream stream, struct mesh_error *error)
{
    cu_enum state = mesh_cuda.cuStreamQuery(stream);
    if (state != MESH_CUDA_ERROR_NOT_READY)
        return mesh_cuda_check(state, "cuStreamQuery", error);
    return MESH_CUDA(error, cuEventCreate, &entry->event, MESH_CU_EVENT_DISABLE_TIMING) &&
           MESH_CUDA(error, cuEventRecord, entry->event, stream);
}

bool mesh_cuda_event_record(struct mesh_cuda_event **events, uintptr_t stream, unsigned gpu,
                            struct mesh_error *error)
{
    struct mesh_cuda_event entry = {.next = *events};
    if (!context_of(stream, gpu, &entry.context, error))
        return false;
    if (!entry.context)
        return true;
    if (!mesh_cuda_push(entry.context, error))
        return false;
    bool ok = record(&entry, (cu_stream)stream, error);
    mesh_cuda_pop();
    if (entry.event)
        *events = mesh_alloc_copy(&entry, sizeof entry);
    return ok;
}

static struct mesh_cuda_event *drop(struct mesh_cuda_event *entry)
{
    struct mesh_cuda_event *next = entry->next;
    /* If the push fails, the event has died with its context. */
    if (mesh_cuda_push(entry->context, NULL)) {
        mesh_cuda.cuEventDestroy_v2(entry->event);
        mesh_cuda_pop();
    }
    free(entry);
    return next;
}

bool mesh_cuda_event_poll(struct mesh_cuda_event **events, struct mesh_error *error)
{
    for (; *events; *events = drop(*events)) {
        if (!mesh_cuda_push((*events)->context, error))
            return false;
        cu_enum state = mesh_cuda.cuEventQuery((*events)->event);
        mesh_cuda_pop();
        if (state)
            return state == MESH_CUDA_ERROR_NOT_READY ||
                   mesh_cuda_check(state, "cuEventQuery", error);
    }
    return true;
}

void mesh_cuda_event_free(struct mesh_cuda_event *events)
{
    while (events)
        events = drop(events);
}
