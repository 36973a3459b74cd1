#include "cuda/backing.h"

#include "cuda/driver.h"

static const uint64_t MIXER = UINT64_C(0x9e3779b97f4a7c15);

/* An address that is not mapped has null attributes, so it too counts as remappable. */
static uint64_t backing_at(const char *address)
{
    cu_enum attributes[] = {MESH_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                            MESH_CU_POINTER_ATTRIBUTE_BUFFER_ID,
                            MESH_CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID};
    unsigned long long is_ordinary = 0, buffer = 0, block = 0;
    void *values[] = {&is_ordinary, &buffer, &block};
    /* Old drivers refuse the last attribute. */
    if (mesh_cuda.cuPointerGetAttributes(3, attributes, values, (uintptr_t)address) &&
        mesh_cuda.cuPointerGetAttributes(2, attributes, values, (uintptr_t)address))
        return 1;
    return is_ordinary ? 0 : (buffer * MIXER + block) * 2 + 1;
}

/* A large tensor in expandable segments has thousands of mappings, too many to ask about for each
 * transfer. An allocator that sleeps remaps whole allocations, so the two ends tell. */
uint64_t mesh_gpu_backing(const char *base, uint64_t length)
{
    uint64_t first = length && mesh_cuda_load(NULL) ? backing_at(base) : 0;
    return first ? first * MIXER + backing_at((const char *)((uintptr_t)base + length - 1)) * 2 : 0;
}
