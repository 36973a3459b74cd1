/* The streams, events and queued copies of the stand-in driver. */
#include <stdlib.h>
#include <unistd.h>

#include "stand_in.h"

/* A copy; or a host function, which runs on a thread of its own and holds up what follows. */
struct work {
    struct work *next;
    CUdeviceptr target, source;
    size_t length;
    CUhostFn function;
    void *argument;
    atomic_bool has_returned;
};

struct CUstream_st {
    pthread_mutex_t lock;
    CUcontext context;
    struct work *first, *last;
    uint64_t queued, done;
    CUstream older; /* the stream that was created before it */
};

struct CUevent_st {
    CUcontext context;
    CUstream stream;
    uint64_t due;
};

static struct CUstream_st default_streams[DEVICES] = {
    [0 ... DEVICES - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

static _Atomic(CUstream) newest_stream;

/* Returns null unless the stream belongs to the current context. */
static CUstream resolve(CUstream stream)
{
    CUcontext context = current_context();
    if (context && (uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD)
        return &default_streams[context->device];
    return context && stream->context == context ? stream : NULL;
}

static struct work *enqueue(CUstream stream, struct work wanted)
{
    struct work *work = malloc(sizeof *work);
    *work = wanted;
    pthread_mutex_lock(&stream->lock);
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    pthread_mutex_unlock(&stream->lock);
    return work;
}

static CUresult run_until(CUstream stream, uint64_t due)
{
    REQUIRE(is_safe(stream, NULL), STREAM_CAPTURE_UNSUPPORTED);
    pthread_mutex_lock(&stream->lock);
    struct work *work;
    while (stream->done < due && (work = stream->first) &&
           (!work->function || work->has_returned)) {
        if (!work->function && !stand_in_settings.has_crashed &&
            copy_now(work->target, work->source, work->length))
            stand_in_settings.has_crashed = true;
        stream->first = work->next;
        stream->done++;
        free(work);
    }
    bool query_events = stream->done >= due || !stream->first;
    pthread_mutex_unlock(&stream->lock);
    REQUIRE(!stand_in_settings.has_crashed, ILLEGAL_ADDRESS);
    return query_events ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

static CUresult queue_any_copy(CUstream stream, CUdeviceptr target, CUdeviceptr source,
                               size_t length, bool is_peer_copy)
{
    REQUIRE(stream = resolve(stream), INVALID_CONTEXT);
    REQUIRE(is_reachable(target, length) && is_reachable(source, length), INVALID_VALUE);
    REQUIRE(route_copy(target, source, is_peer_copy), INVALID_VALUE);
    enqueue(stream, (struct work){.target = target, .source = source, .length = length});
    return CUDA_SUCCESS;
}

static CUresult queue_copy(CUstream stream, CUdeviceptr target, CUdeviceptr source, size_t length)
{
    return queue_any_copy(stream, target, source, length, false);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE); /* Others wait for stream 0. */
    *stream = malloc(sizeof **stream);
    **stream =
        (struct CUstream_st){.lock = PTHREAD_MUTEX_INITIALIZER, .context = current_context()};
    while (!atomic_compare_exchange_weak(&newest_stream, &(*stream)->older, *stream))
        continue;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
    bool is_default = (uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD;
    REQUIRE(*context = is_default ? current_context() : stream->context, INVALID_CONTEXT);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    REQUIRE(stream = resolve(stream), INVALID_CONTEXT);
    return run_until(stream, UINT64_MAX);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    CUresult state;
    while ((state = cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY)
        usleep(100);
    return state;
}

CUresult cuCtxSynchronize(void)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(is_safe(NULL, current_context()), STREAM_CAPTURE_UNSUPPORTED);
    CUresult result = cuStreamSynchronize(NULL);
    for (CUstream stream = newest_stream; !result && stream; stream = stream->older)
        if (stream->context == current_context())
            result = cuStreamSynchronize(stream);
    return result;
}

static void *call(void *argument)
{
    struct work *work = argument;
    work->function(work->argument);
    work->has_returned = true;
    return NULL;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
    pthread_t thread;
    REQUIRE(stream = resolve(stream), INVALID_CONTEXT);
    struct work *work = enqueue(stream, (struct work){.function = function, .argument = argument});
    REQUIRE(!pthread_create(&thread, NULL, call, work), OPERATING_SYSTEM);
    pthread_detach(thread);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t length, CUstream stream)
{
    stand_in_counters.copy_calls++;
    return queue_copy(stream, target, source, length);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext to, CUdeviceptr source, CUcontext from,
                           size_t length, CUstream stream)
{
    stand_in_counters.copy_calls++;
    REQUIRE(to && from, INVALID_CONTEXT);
    REQUIRE(device_of(target) == to->device && device_of(source) == from->device, INVALID_VALUE);
    return queue_any_copy(stream, target, source, length, true);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream)
{
    stand_in_counters.copy_calls++;
    REQUIRE(copy->srcMemoryType == CU_MEMORYTYPE_UNIFIED, INVALID_VALUE);
    REQUIRE(copy->dstMemoryType == CU_MEMORYTYPE_UNIFIED, INVALID_VALUE);
    REQUIRE(!(copy->srcXInBytes | copy->srcY | copy->dstXInBytes | copy->dstY), INVALID_VALUE);
    REQUIRE(copy->WidthInBytes <= copy->srcPitch && copy->srcPitch <= INT32_MAX, INVALID_VALUE);
    REQUIRE(copy->WidthInBytes <= copy->dstPitch && copy->dstPitch <= INT32_MAX, INVALID_VALUE);
    /* Within a device it "may fail for pitches not computed by cuMemAllocPitch()". */
    REQUIRE(!(copy->srcDevice & copy->dstDevice & DEVICE_BIT), INVALID_VALUE);
    /* A rectangle has one pointer a side, so it must lie in one allocation. */
    size_t rows = copy->Height - 1;
    REQUIRE(is_reachable(copy->srcDevice, rows * copy->srcPitch + copy->WidthInBytes) &&
                is_reachable(copy->dstDevice, rows * copy->dstPitch + copy->WidthInBytes),
            INVALID_VALUE);
    CUresult result = CUDA_SUCCESS;
    for (size_t row = 0; !result && row < copy->Height; row++)
        result = queue_copy(stream, copy->dstDevice + row * copy->dstPitch,
                            copy->srcDevice + row * copy->srcPitch, copy->WidthInBytes);
    return result;
}

#ifndef OLD_DRIVER
CUresult cuMemcpyBatchAsync(CUdeviceptr *targets, CUdeviceptr *sources, size_t *lengths,
                            size_t count, CUmemcpyAttributes *attributes, size_t *firsts,
                            size_t attribute_count, size_t *failed, CUstream stream)
{
    stand_in_counters.copy_calls++;
    *failed = SIZE_MAX;
    REQUIRE((uintptr_t)stream > (uintptr_t)CU_STREAM_LEGACY, INVALID_VALUE);
    REQUIRE(count && attribute_count == 1 && !*firsts, INVALID_VALUE);
    REQUIRE(attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, INVALID_VALUE);
    CUresult result = CUDA_SUCCESS;
    while (!result && count--) /* backwards, since a batch has no order */
        result = lengths[count] ? queue_copy(stream, targets[count], sources[count], lengths[count])
                                : CUDA_ERROR_INVALID_VALUE;
    return result;
}
#endif

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(flags == CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
    *event = malloc(sizeof **event);
    **event = (struct CUevent_st){.context = current_context()};
    stand_in_counters.events++;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    REQUIRE(event->context == current_context(), INVALID_HANDLE);
    REQUIRE(event->stream = resolve(stream), INVALID_CONTEXT);
    pthread_mutex_lock(&event->stream->lock);
    event->due = event->stream->queued;
    pthread_mutex_unlock(&event->stream->lock);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    return event->stream ? run_until(event->stream, event->due) : CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    free(event);
    stand_in_counters.events--;
    return CUDA_SUCCESS;
}
