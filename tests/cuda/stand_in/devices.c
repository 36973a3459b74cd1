/* The devices, contexts and errors of the stand-in driver. */
#include <stdio.h>

#include "stand_in.h"

enum { STACK = 8 };

struct settings stand_in_settings;
struct counters stand_in_counters;

static atomic_bool has_started;
static struct CUctx_st contexts[DEVICES] = {{.device = 0}, {.device = 1}, {.device = 2}};
static _Thread_local CUcontext stack[STACK];
static _Thread_local int depth;

CUcontext current_context(void)
{
    return depth ? stack[depth - 1] : NULL;
}

CUresult cuInit(unsigned flags)
{
    REQUIRE(!flags, INVALID_VALUE);
    has_started = true;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
#define NAME(code) error == code ? #code:
    *name = NAME(CUDA_ERROR_INVALID_VALUE) NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_OUT_OF_MEMORY) NAME(CUDA_ERROR_ILLEGAL_ADDRESS) NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
    REQUIRE(has_started, NOT_INITIALIZED);
    *count = DEVICES;
    return CUDA_SUCCESS;
}

/* A handle is not its ordinal, so that confusing the two fails. */
bool is_device(CUdevice device)
{
    return device >= DEVICES && device < 2 * DEVICES;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    REQUIRE(has_started, NOT_INITIALIZED);
    REQUIRE(is_device(*device = ordinal + DEVICES), INVALID_DEVICE);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device)
{
    REQUIRE(is_device(device), INVALID_DEVICE);
    snprintf(name, (size_t)room, "Stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device)
{
    REQUIRE(is_device(device), INVALID_DEVICE);
    snprintf(id, (size_t)room, "0000:F%d:00.0", device - DEVICES);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    REQUIRE(is_device(device), INVALID_DEVICE);
    switch (attribute) {
#ifndef OLD_DRIVER
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = true;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        *value = device - DEVICES == ORDERING_DEVICE ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : 0;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value =
            device - DEVICES == FLUSHING_DEVICE ? CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST : 0;
        return CUDA_SUCCESS;
#endif
    default:
        (void)value;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    REQUIRE(is_device(device), INVALID_DEVICE);
    *context = &contexts[device - DEVICES];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    REQUIRE(context && depth < STACK, INVALID_CONTEXT);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    REQUIRE(depth, INVALID_CONTEXT);
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    REQUIRE(depth, INVALID_CONTEXT);
    *flags = current_context()->flags;
    return CUDA_SUCCESS;
}

#ifndef OLD_DRIVER
CUresult cuCtxSetFlags(unsigned flags)
{
    REQUIRE(depth, INVALID_CONTEXT);
    current_context()->flags = flags;
    stand_in_counters.context_flag_calls++;
    return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope scope)
{
    REQUIRE(depth, INVALID_CONTEXT);
    REQUIRE(current_context()->device == FLUSHING_DEVICE, NOT_SUPPORTED);
    REQUIRE(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, INVALID_VALUE);
    REQUIRE(scope >= CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, INVALID_VALUE);
    stand_in_counters.flushes++;
    return CUDA_SUCCESS;
}
#endif
