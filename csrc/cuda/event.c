#include "cuda/event.h"

#include <stdlib.h>

enum { LAST_DEFAULT_STREAM = 2 }; /* null, legacy and per-thread */

/* Leaves it null for a default stream of a thread without a context, which has queued nothing. */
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
    const struct mesh_gpu *facts = mesh_gpu_enter(gpu, error);
    if (facts) {
        *context = facts->context;
        mesh_gpu_leave();
    }
    return facts;
}

static bool record(struct mesh_cuda_event *mark, cu_stream stream, struct mesh_error *error)
{
    cu_enum state = mesh_cuda.cuStreamQuery(stream);
    if (state != MESH_CUDA_ERROR_NOT_READY)
        return mesh_cuda_check(state, "cuStreamQuery", error);
    return MESH_CUDA(error, cuEventCreate, &mark->event, MESH_CU_EVENT_DISABLE_TIMING) &&
           MESH_CUDA(error, cuEventRecord, mark->event, stream);
}

bool mesh_cuda_event_record(struct mesh_cuda_event **marks, uintptr_t stream, unsigned gpu,
                            struct mesh_error *error)
{
    struct mesh_cuda_event mark = {.next = *marks};
    if (!context_of(stream, gpu, &mark.context, error))
        return false;
    if (!mark.context)
        return true;
    if (!mesh_cuda_enter(mark.context, error))
        return false;
    bool ok = record(&mark, (cu_stream)stream, error);
    mesh_gpu_leave();
    if (mark.event)
        *marks = mesh_alloc_copy(&mark, sizeof mark);
    return ok;
}

static struct mesh_cuda_event *drop(struct mesh_cuda_event *mark)
{
    struct mesh_cuda_event *next = mark->next;
    if (mesh_cuda_enter(mark->context,
                        &(struct mesh_error){0})) { /* or the event died with its context */
        mesh_cuda.cuEventDestroy_v2(mark->event);
        mesh_gpu_leave();
    }
    free(mark);
    return next;
}

bool mesh_cuda_event_poll(struct mesh_cuda_event **marks, struct mesh_error *error)
{
    for (; *marks; *marks = drop(*marks)) {
        if (!mesh_cuda_enter((*marks)->context, error))
            return false;
        cu_enum state = mesh_cuda.cuEventQuery((*marks)->event);
        mesh_gpu_leave();
        if (state)
            return state == MESH_CUDA_ERROR_NOT_READY ||
                   mesh_cuda_check(state, "cuEventQuery", error);
    }
    return true;
}

void mesh_cuda_event_free(struct mesh_cuda_event *marks)
{
    while (marks)
        marks = drop(marks);
}

void mesh_cuda_event_pause(void)
{
    nanosleep(&(struct timespec){.tv_nsec = 20 * MESH_MICROSECOND}, NULL);
}
