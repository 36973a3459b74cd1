/* The CUDA driver, loaded when device memory first appears, and each device's primary context.
 *
 * A `gpu` is a device's ordinal plus one, so that 0 means the host. Any thread may call these. */
#pragma once

#include "base/system.h"
#include "cuda/api.h"

enum { MESH_MAX_GPUS = 32 }; /* the host included; a mask has a bit for each */

#define MESH_DECLARE(name, ...) cu_enum (*name)(__VA_ARGS__);
extern struct mesh_cuda_calls {
    MESH_CUDA_CALLS(MESH_DECLARE, MESH_DECLARE)
} mesh_cuda; /* filled by a load that succeeds */
#undef MESH_DECLARE

struct mesh_gpu {
    cu_context context;
    char name[96], bus_id[16];
    bool has_dma_buf;
    bool orders_writes, can_flush_writes; /* those of a NIC */
};

bool mesh_cuda_load(struct mesh_error *error);
/* Whether anything in this process has loaded it. If not, no pointer is a device's. */
bool mesh_cuda_is_in_process(void);
/* False, with the call and its error named, unless `result` is success. */
bool mesh_cuda_check(cu_enum result, const char *call, struct mesh_error *error);
#define MESH_CUDA(error, call, ...) mesh_cuda_check(mesh_cuda.call(__VA_ARGS__), #call, error)

/* Needs no context, and makes none. */
bool mesh_gpu_describe(unsigned gpu, struct mesh_gpu *facts, struct mesh_error *error);
/* Makes its context current until the leave. Null on failure. */
const struct mesh_gpu *mesh_gpu_push(unsigned gpu, struct mesh_error *error);
bool mesh_cuda_push(cu_context context, struct mesh_error *error); /* likewise, for any context */
void mesh_cuda_pop(void);

/* Whose memory the range is. False if it is only partly a device's. */
bool mesh_gpu_locate(const char *base, uint64_t length, unsigned *gpu, struct mesh_error *error);
