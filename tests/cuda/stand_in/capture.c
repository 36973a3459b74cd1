/* Graph capture in the stand-in driver, by the rules that cuda.h gives under
 * cuThreadExchangeStreamCaptureMode. One stream at a time can capture, and no graph is made. */
#include "stand_in.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct capture {
    CUstream stream; /* null if nothing is being captured */
    CUcontext context;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool is_invalidated;
} capture;
static _Thread_local CUstreamCaptureMode thread_mode;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

static bool prohibits_unsafe_calls(void)
{
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (pthread_equal(capture.thread, pthread_self()))
        return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

bool is_safe(CUstream stream, CUcontext context)
{
    pthread_mutex_lock(&lock);
    bool breaks = capture.stream && (stream == capture.stream || context == capture.context ||
                                     prohibits_unsafe_calls());
    capture.is_invalidated |= breaks;
    pthread_mutex_unlock(&lock);
    return !breaks;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE((uintptr_t)stream > (uintptr_t)CU_STREAM_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
    pthread_mutex_lock(&lock);
    bool is_first = !capture.stream;
    if (is_first)
        capture = (struct capture){stream, current_context(), mode, pthread_self(), false};
    pthread_mutex_unlock(&lock);
    return is_first ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
    pthread_mutex_lock(&lock);
    struct capture ended = capture;
    if (ended.stream == stream)
        capture.stream = NULL;
    pthread_mutex_unlock(&lock);
    *graph = NULL;
    REQUIRE(ended.stream == stream, ILLEGAL_STATE);
    REQUIRE(!ended.is_invalidated, STREAM_CAPTURE_INVALIDATED);
    return CUDA_SUCCESS;
}
