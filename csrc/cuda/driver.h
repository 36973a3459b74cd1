/* The CUDA driver, loaded when device memory first appears, and each device's primary context.
 *
 * A `gpu` is a device's ordinal plus one, so that 0 means the host. Any thread may call these. */
#pragma once

#include "base/system.h"
#include "cuda/api.h"

enum { MESH_MAX_GPUS = 32 }; /* This counts the host too. A mask of GPUs has a bit for each. */

#define MESH_DECLARE(name, ...) cu_enum (*name)(__VA_ARGS__);
extern struct mesh_cuda_calls {
    MESH_CUDA_CALLS(MESH_DECLARE, MESH_DECLARE)
} mesh_cuda; /* filled in by mesh_cuda_load */
#undef MESH_DECLARE

struct mesh_gpu {
    int device; /* the driver's handle */
    cu_context context;
    char name[96], bus_id[16];
    bool has_dma_buf;
    bool orders_writes, can_flush_writes; /* These concern writes by a NIC. */
};

bool mesh_cuda_load(struct mesh_error *error);
/* Whether anything in this process has started the driver. If not, no pointer is device memory. */
bool mesh_cuda_is_in_process(void);
/* Returns false, with an error that names the call, unless `result` is success. */
bool mesh_cuda_check(cu_enum result, const char *call, struct mesh_error *error);
#define MESH_CUDA(error, call, ...) mesh_cuda_check(mesh_cuda.call(__VA_ARGS__), #call, error)

/* This needs no CUDA context, and creates none. */
bool mesh_gpu_describe(unsigned gpu, struct mesh_gpu *facts, struct mesh_error *error);
/* Makes the GPU's primary context current until mesh_cuda_pop. Returns null on failure. */
const struct mesh_gpu *mesh_gpu_push(unsigned gpu, struct mesh_error *error);
/* Makes any context current until mesh_cuda_pop. */
bool mesh_cuda_push(cu_context context, struct mesh_error *error);
void mesh_cuda_pop(void);

/* Finds the GPU that holds the range, or 0 for the host. Fails if only a part is on a device. */
bool mesh_gpu_locate(const char *base, uint64_t length, unsigned *gpu, struct mesh_error *error);
/* Whether a host range that is not empty comes from cudaHostAlloc or cudaHostRegister. */
bool mesh_cuda_has_pinned(const char *base, uint64_t length);
