/* A stand-in for libcuda.so.1, compiled against NVIDIA's cuda.h.
 *
 * A device address is a host address with a high bit set, so any CPU access to it faults. Queued
 * work runs only when somebody asks whether it has, so a missed synchronisation sees old bytes. */
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define DEVICE_BIT (UINT64_C(1) << 52)
#define REQUIRE(condition, error)                                                                  \
    if (!(condition))                                                                              \
    return CUDA_ERROR_##error

/* Towards a NIC's writes, device 0 needs a flush, 1 orders them itself, and 2 can do neither. */
enum { FLUSHING_DEVICE, ORDERING_DEVICE, DEVICES = 3 };
/* Devices 0 and 1 can have peer access to each other, and 2 has no peer. */
enum { ISOLATED_DEVICE = 2 };

/* driver.py mirrors the next two structures. */
extern struct settings {
    _Atomic uint64_t is_remappable; /* as with expandable segments: no IPC, no attributes */
    _Atomic uint64_t has_dma_buf, has_peer_memory; /* what the kernel supports */
    _Atomic uint64_t is_managed;
    _Atomic uint64_t cannot_pin;        /* cuMemHostAlloc finds no memory. */
    _Atomic uint64_t stalls_ipc_closes; /* cuIpcCloseMemHandle waits until this is cleared. */
    _Atomic uint64_t has_crashed;       /* as after a kernel's fault: all queued work fails */
    _Atomic uint64_t refused_nics;    /* Bit n keeps dma-bufs from the NIC whose name ends in n. */
    _Atomic uint64_t stalls_exports;  /* Exporting a dma-buf waits until this is cleared. */
    _Atomic uint64_t registered_host; /* cudaHostRegister has pinned the MiB at this address. */
} stand_in_settings;

extern struct counters {
    _Atomic uint64_t pinned_bytes, allocations, imports, events;
    _Atomic uint64_t copy_calls, flushes, sync_memops_calls;
    _Atomic uint64_t copies_through_host; /* between two GPUs, without peer access */
    _Atomic uint64_t stalled_ipc_closes;
    _Atomic uint64_t exports, attachments; /* dma-bufs, and their registrations with a NIC */
    _Atomic uint64_t stalled_exports, pointer_queries, context_flag_calls;
} stand_in_counters;

struct CUctx_st {
    int device;
    unsigned flags;
};

/* Returns this thread's context, or null. */
CUcontext current_context(void);
bool is_device(CUdevice device);

/* Whether this thread may now wait or allocate. If not, the graph capture is invalidated. Waiting
 * for the capturing `stream`, or for its whole `context`, does that in every mode. Both may be
 * null. */
bool is_safe(CUstream stream, CUcontext context);

/* Gives the current context access to a device's memory, or returns false if it cannot have it. */
bool enable_peer(int device);
/* Counts a copy that goes through the host, and returns false for one that the driver refuses. */
bool route_copy(CUdeviceptr target, CUdeviceptr source, bool is_peer_copy);

/* Returns the device that holds the address, or -1 for the host. */
int device_of(CUdeviceptr address);
/* Whether the range is host memory, or is mapped and lies within one allocation. */
bool is_reachable(CUdeviceptr address, size_t length);
CUresult copy_now(CUdeviceptr target, CUdeviceptr source, size_t length);
