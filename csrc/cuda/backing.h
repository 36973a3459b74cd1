/* Records the physical memory behind device addresses that a program can remap with cuMemMap, as
 * vLLM's sleep mode and elastic KV caches do. A NIC keeps the memory that it was given, and would
 * go on using it. A record is constant, and any thread may call these without a CUDA context. */
#pragma once

#include "base/system.h"

/* The least that the driver maps at a time. */
#define MESH_GPU_PAGE_BYTES (UINT64_C(2) * MESH_MIB)

struct mesh_gpu_backing {
    bool has_holes; /* Some addresses had no memory. They may get some without counting as changed.
                     */
    size_t count;
    struct mesh_gpu_mapping {
        uintptr_t start, end; /* the part of the mapping that lies in the recorded range */
        struct mesh_gpu_identity {
            unsigned long long is_ordinary, is_mapped, buffer, block;
        } identity;
    } *mappings; /* sorted by address */
};

/* Returns null for device memory that cannot be remapped. */
struct mesh_gpu_backing *mesh_gpu_backing_new(unsigned gpu, const char *base, uint64_t length);
void mesh_gpu_backing_free(struct mesh_gpu_backing *backing);

/* Whether any recorded mapping in the range has been unmapped or replaced. It makes one driver call
 * for each of them. */
bool mesh_gpu_backing_has_changed(const struct mesh_gpu_backing *backing, const char *start,
                                  uint64_t length);
