/* The part of CUDA's driver API that is used, declared here so that building needs no toolkit.
 * tests/cuda checks every name, number and layout against NVIDIA's cuda.h. */
#pragma once

#include <stddef.h>

typedef struct CUctx_st *cu_context;
typedef struct CUstream_st *cu_stream;
typedef struct CUevent_st *cu_event;
typedef unsigned long long cu_pointer;
typedef unsigned cu_enum; /* also the result of every call, where 0 is success */

/* Each constant is defined as MESH_ followed by its name in cuda.h. */
#define MESH_CUDA_CONSTANTS(X)                                                                     \
    X(CUDA_ERROR_INVALID_CONTEXT, 201)                                                             \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CU_MEMORYTYPE_HOST, 1)                                                                       \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                     \
    X(CU_MEMORYTYPE_UNIFIED, 4)                                                                    \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                                                         \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                                           \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                                          \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)                                         \
    X(CU_POINTER_ATTRIBUTE_MAPPED, 13)                                                             \
    X(CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, 20)                                                    \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, 117)                               \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)                                    \
    X(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                                                  \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, 1)                                              \
    X(CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)                                               \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, 100)                                               \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, 0)                                       \
    X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                                      \
    X(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1)                                                        \
    X(CU_MEMHOSTALLOC_PORTABLE, 1)                                                                 \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                                       \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_CTX_SYNC_MEMOPS, 0x80)

#define MESH_DEFINE(name, value) MESH_##name = value,
enum { MESH_CUDA_CONSTANTS(MESH_DEFINE) };
#undef MESH_DEFINE

struct cu_ipc_handle {
    char reserved[64];
};

struct cu_copy_2d {
    struct {
        size_t x, y;
        cu_enum memory_type;
        void *host;
        cu_pointer device;
        void *array;
        size_t pitch;
    } source, target;
    size_t width, height;
};

struct cu_copy_attributes {
    cu_enum source_order;
    int location_hints[4];
    unsigned flags;
};

/* The calls go by their exported symbols. Drivers before CUDA 12.8 lack some optional ones. */
#define MESH_CUDA_CALLS(X, OPTIONAL)                                                               \
    X(cuInit, unsigned)                                                                            \
    X(cuGetErrorName, cu_enum, const char **)                                                      \
    X(cuDeviceGetCount, int *)                                                                     \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDeviceGetName, char *, int, int)                                                           \
    X(cuDeviceGetPCIBusId, char *, int, int)                                                       \
    X(cuDeviceGetAttribute, int *, cu_enum, int)                                                   \
    X(cuDevicePrimaryCtxRetain, cu_context *, int)                                                 \
    X(cuCtxPushCurrent_v2, cu_context)                                                             \
    X(cuCtxPopCurrent_v2, cu_context *)                                                            \
    X(cuThreadExchangeStreamCaptureMode, cu_enum *)                                                \
    X(cuCtxEnablePeerAccess, cu_context, unsigned)                                                 \
    X(cuCtxGetFlags, unsigned *)                                                                   \
    X(cuPointerGetAttributes, unsigned, cu_enum *, void **, cu_pointer)                            \
    X(cuPointerSetAttribute, const void *, cu_enum, cu_pointer)                                    \
    X(cuMemAlloc_v2, cu_pointer *, size_t)                                                         \
    X(cuMemFree_v2, cu_pointer)                                                                    \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                   \
    X(cuMemGetAddressRange_v2, cu_pointer *, size_t *, cu_pointer)                                 \
    X(cuMemcpyAsync, cu_pointer, cu_pointer, size_t, cu_stream)                                    \
    X(cuMemcpyPeerAsync, cu_pointer, cu_context, cu_pointer, cu_context, size_t, cu_stream)        \
    X(cuMemcpy2DAsync_v2, const struct cu_copy_2d *, cu_stream)                                    \
    X(cuIpcGetMemHandle, struct cu_ipc_handle *, cu_pointer)                                       \
    X(cuIpcOpenMemHandle_v2, cu_pointer *, struct cu_ipc_handle, unsigned)                         \
    X(cuIpcCloseMemHandle, cu_pointer)                                                             \
    X(cuStreamCreate, cu_stream *, unsigned)                                                       \
    X(cuStreamGetCtx, cu_stream, cu_context *)                                                     \
    X(cuStreamQuery, cu_stream)                                                                    \
    X(cuStreamSynchronize, cu_stream)                                                              \
    X(cuEventCreate, cu_event *, unsigned)                                                         \
    X(cuEventRecord, cu_event, cu_stream)                                                          \
    X(cuEventQuery, cu_event)                                                                      \
    X(cuEventDestroy_v2, cu_event)                                                                 \
    OPTIONAL(cuFlushGPUDirectRDMAWrites, cu_enum, cu_enum)                                         \
    OPTIONAL(cuMemGetHandleForAddressRange, void *, cu_pointer, size_t, cu_enum,                   \
             unsigned long long)                                                                   \
    OPTIONAL(cuCtxSetFlags, unsigned)                                                              \
    OPTIONAL(cuMemcpyBatchAsync, cu_pointer *, cu_pointer *, size_t *, size_t,                     \
             struct cu_copy_attributes *, size_t *, size_t, size_t *, cu_stream)
