#include "cuda/driver.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <link.h>
#include <string.h>

#define LIBRARY "libcuda.so.1"

struct mesh_cuda_calls mesh_cuda;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_loaded, is_open[MESH_MAX_GPUS];
static struct mesh_gpu gpus[MESH_MAX_GPUS]; /* Their contexts are kept until the process ends. */

bool mesh_cuda_check(cu_enum result, const char *call, struct mesh_error *error)
{
    const char *name = NULL;
    if (result)
        mesh_cuda.cuGetErrorName(result, &name);
    return !result || mesh_fail(error, MESH_REGISTRATION_FAILED, "CUDA's %s failed with %s (%u)",
                                call, name ? name : "an unknown error", result);
}

static bool load(struct mesh_error *error)
{
#define REQUIRED(name, ...) {#name, &mesh_cuda.name, true},
#define OPTIONAL(name, ...) {#name, &mesh_cuda.name, false},
    static const struct {
        const char *name;
        void *slot;
        bool is_required;
    } calls[] = {MESH_CUDA_CALLS(REQUIRED, OPTIONAL)};

    void *library = dlopen(LIBRARY, RTLD_NOW);
    if (!library)
        return mesh_fail(error, MESH_REGISTRATION_FAILED,
                         "the CUDA driver does not load (%s); install NVIDIA's driver, or in a "
                         "container pass the GPUs through",
                         dlerror());
    for (size_t i = 0; i < MESH_COUNT(calls); i++) {
        void *address = dlsym(library, calls[i].name);
        if (!address && calls[i].is_required)
            return mesh_fail(error, MESH_REGISTRATION_FAILED,
                             "the CUDA driver has no %s; install one for CUDA 11 or later",
                             calls[i].name);
        memcpy(calls[i].slot, &address, sizeof address);
    }
    return MESH_CUDA(error, cuInit, 0);
}

bool mesh_cuda_load(struct mesh_error *error)
{
    if (atomic_load(&is_loaded))
        return true;
    pthread_mutex_lock(&lock);
    bool ok = atomic_load(&is_loaded) || load(error);
    atomic_store(&is_loaded, ok);
    pthread_mutex_unlock(&lock);
    return ok;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

/* Looking for a library that is not loaded searches the file system, so it is done again only after
 * the process has loaded something. */
static void *open_if_loaded(void)
{
    static _Atomic unsigned long long absent_at;
    unsigned long long loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == atomic_load(&absent_at))
        return NULL;
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    if (!library)
        atomic_store(&absent_at, loads);
    return library;
}

bool mesh_cuda_is_in_process(void)
{
    if (atomic_load(&is_loaded))
        return true;
    /* Importing torch loads the library. Only a driver that has been started can own memory, and
     * starting it here would spoil CUDA for a child that the program forks later. */
    void *library = open_if_loaded();
    if (!library)
        return false;
    cu_enum (*count_devices)(int *) = dlsym(library, "cuDeviceGetCount");
    bool has_started = count_devices && !count_devices(&(int){0});
    dlclose(library);
    return has_started;
}

/* Returns 0 if the driver is older than the attribute. */
static int attribute_of(int device, cu_enum attribute)
{
    int value;
    return mesh_cuda.cuDeviceGetAttribute(&value, attribute, device) ? 0 : value;
}

bool mesh_gpu_describe(unsigned gpu, struct mesh_gpu *facts, struct mesh_error *error)
{
    int count, device;
    if (!mesh_cuda_load(error) || !MESH_CUDA(error, cuDeviceGetCount, &count))
        return false;
    if (gpu > (unsigned)count || gpu >= MESH_MAX_GPUS)
        return mesh_fail(error, MESH_REGISTRATION_FAILED,
                         "there is no device 'cuda:%u': this process can use %d", gpu - 1,
                         MESH_MIN(count, MESH_MAX_GPUS - 1));
    if (!MESH_CUDA(error, cuDeviceGet, &device, (int)gpu - 1))
        return false;
    int ordering = attribute_of(device, MESH_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
    int flushes =
        attribute_of(device, MESH_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    *facts = (struct mesh_gpu){
        .device = device,
        .has_dma_buf = mesh_cuda.cuMemGetHandleForAddressRange &&
                       attribute_of(device, MESH_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
        .orders_writes = ordering >= MESH_CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
        .can_flush_writes = mesh_cuda.cuFlushGPUDirectRDMAWrites &&
                            flushes & MESH_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST,
    };
    return MESH_CUDA(error, cuDeviceGetName, facts->name, sizeof facts->name, device) &&
           MESH_CUDA(error, cuDeviceGetPCIBusId, facts->bus_id, sizeof facts->bus_id, device);
}

static bool open_gpu(unsigned gpu, struct mesh_error *error)
{
    struct mesh_gpu facts;
    if (!mesh_gpu_describe(gpu, &facts, error) ||
        !MESH_CUDA(error, cuDevicePrimaryCtxRetain, &facts.context, facts.device))
        return false;
    pthread_mutex_lock(&lock);
    if (!atomic_load(&is_open[gpu]))
        gpus[gpu] = facts;
    atomic_store(&is_open[gpu], true);
    pthread_mutex_unlock(&lock);
    return true;
}

/* While a program captures a CUDA graph, a wait by any thread that is not in relaxed capture mode
 * would spoil the capture. */
/* This holds the thread's own mode while `depth` is not 0. */
static _Thread_local cu_enum capture_mode;
static _Thread_local unsigned depth;

bool mesh_cuda_push(cu_context context, struct mesh_error *error)
{
    if (!MESH_CUDA(error, cuCtxPushCurrent_v2, context))
        return false;
    if (!depth++) {
        capture_mode = MESH_CU_STREAM_CAPTURE_MODE_RELAXED;
        /* This fails only on an invalid mode. */
        mesh_cuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    }
    return true;
}

const struct mesh_gpu *mesh_gpu_push(unsigned gpu, struct mesh_error *error)
{
    bool is_ready = (gpu < MESH_MAX_GPUS && atomic_load(&is_open[gpu])) || open_gpu(gpu, error);
    return is_ready && mesh_cuda_push(gpus[gpu].context, error) ? &gpus[gpu] : NULL;
}

void mesh_cuda_pop(void)
{
    if (!--depth)
        mesh_cuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    /* This fails only if there is no context to pop. */
    mesh_cuda.cuCtxPopCurrent_v2(&(cu_context){NULL});
}

static bool locate_byte(const char *address, unsigned *gpu, struct mesh_error *error)
{
    cu_enum attributes[] = {MESH_CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                            MESH_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    int ordinal = 0;
    void *values[] = {&type, &ordinal};
    bool ok = MESH_CUDA(error, cuPointerGetAttributes, 2, attributes, values, (uintptr_t)address);
    *gpu = type == MESH_CU_MEMORYTYPE_DEVICE ? (unsigned)ordinal + 1 : 0;
    return ok;
}

bool mesh_gpu_locate(const char *base, uint64_t length, unsigned *gpu, struct mesh_error *error)
{
    unsigned at_end;
    *gpu = 0;
    if (!length || !mesh_cuda_is_in_process())
        return true;
    if (!mesh_cuda_load(error) || !locate_byte(base, gpu, error) ||
        !locate_byte((const char *)((uintptr_t)base + length - 1), &at_end, error))
        return false;
    return *gpu == at_end || mesh_fail(error, MESH_REGISTRATION_FAILED,
                                       "the %" PRIu64 " bytes at %p are only partly one device's "
                                       "memory; check the pointer and the length",
                                       length, (const void *)base);
}

/* A GPU may also reach pageable memory, but the driver keeps no buffer for that. */
static bool has_pinned_byte(uintptr_t address)
{
    cu_enum attributes[] = {MESH_CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                            MESH_CU_POINTER_ATTRIBUTE_BUFFER_ID};
    unsigned type = 0;
    unsigned long long buffer = 0;
    return !mesh_cuda.cuPointerGetAttributes(2, attributes, (void *[]){&type, &buffer}, address) &&
           type == MESH_CU_MEMORYTYPE_HOST && buffer;
}

bool mesh_cuda_has_pinned(const char *base, uint64_t length)
{
    return mesh_cuda_is_in_process() && mesh_cuda_load(NULL) && has_pinned_byte((uintptr_t)base) &&
           has_pinned_byte((uintptr_t)base + length - 1);
}
