#include "cuda/backing.h"

#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"

/* The manual does not say which of the two ids a new mapping changes, so both are kept. */
static struct mesh_gpu_identity identity_at(uintptr_t address)
{
    cu_enum attributes[] = {MESH_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                            MESH_CU_POINTER_ATTRIBUTE_MAPPED, MESH_CU_POINTER_ATTRIBUTE_BUFFER_ID,
                            MESH_CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID};
    struct mesh_gpu_identity found = {0};
    void *values[] = {&found.is_ordinary, &found.is_mapped, &found.buffer, &found.block};
    /* Old drivers refuse the last attribute. */
    if (mesh_cuda.cuPointerGetAttributes(4, attributes, values, address) &&
        mesh_cuda.cuPointerGetAttributes(3, attributes, values, address))
        return (struct mesh_gpu_identity){0};
    return found;
}

/* cuMemGetAddressRange gives one mapping, whereas the attribute RANGE_SIZE gives the whole
 * reservation. This needs a context. */
static void record(struct mesh_gpu_backing *backing, uintptr_t at, uintptr_t end)
{
    for (size_t capacity = 0; at < end;) {
        struct mesh_gpu_identity identity = identity_at(at);
        cu_pointer base;
        size_t length;
        if (!identity.is_mapped || mesh_cuda.cuMemGetAddressRange_v2(&base, &length, at) ||
            at - base >= length) {
            backing->has_holes = true;
            at += MESH_MIN(MESH_GPU_PAGE_BYTES, end - at);
            continue;
        }
        if (backing->count == capacity)
            backing->mappings = mesh_grow(backing->mappings, &capacity, sizeof *backing->mappings);
        uintptr_t next = MESH_MIN((uintptr_t)(base + length), end);
        backing->mappings[backing->count++] = (struct mesh_gpu_mapping){at, next, identity};
        at = next;
    }
}

struct mesh_gpu_backing *mesh_gpu_backing_new(unsigned gpu, const char *base, uint64_t length)
{
    if (!length || !mesh_cuda_load(NULL) || identity_at((uintptr_t)base).is_ordinary)
        return NULL;
    struct mesh_gpu_backing *backing = mesh_alloc_zeroed(sizeof *backing);
    if (mesh_gpu_push(gpu, NULL)) {
        record(backing, (uintptr_t)base, (uintptr_t)base + length);
        mesh_cuda_pop();
    }
    backing->has_holes |= !backing->count;
    return backing;
}

void mesh_gpu_backing_free(struct mesh_gpu_backing *backing)
{
    if (backing)
        free(backing->mappings);
    free(backing);
}

static size_t first_ending_after(const struct mesh_gpu_backing *backing, uintptr_t address)
{
    size_t low = 0, high = backing->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (backing->mappings[middle].end <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The driver unmaps only whole mappings, so one address of each tells. */
bool mesh_gpu_backing_has_changed(const struct mesh_gpu_backing *backing, const char *start,
                                  uint64_t length)
{
    for (size_t i = first_ending_after(backing, (uintptr_t)start);
         i < backing->count && backing->mappings[i].start < (uintptr_t)start + length; i++) {
        struct mesh_gpu_identity now = identity_at(backing->mappings[i].start);
        if (memcmp(&now, &backing->mappings[i].identity, sizeof now))
            return true;
    }
    return false;
}
