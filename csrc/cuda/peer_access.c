#include "cuda/peer_access.h"

static _Atomic uint32_t tried[MESH_MAX_GPUS]; /* For each GPU, this is a mask of the others. */

cu_context mesh_gpu_context(unsigned gpu, struct mesh_error *error)
{
    const struct mesh_gpu *facts = mesh_gpu_push(gpu, error);
    if (!facts)
        return NULL;
    mesh_cuda_pop();
    return facts->context;
}

static void enable(unsigned gpu, unsigned other)
{
    if (atomic_load(&tried[gpu]) >> other & 1)
        return;
    atomic_fetch_or(&tried[gpu], 1u << other);
    cu_context context = mesh_gpu_context(other, NULL);
    if (context && mesh_gpu_push(gpu, NULL)) {
        /* This fails if the access is impossible or already enabled. Copies work either way. */
        mesh_cuda.cuCtxEnablePeerAccess(context, 0);
        mesh_cuda_pop();
    }
}

void mesh_gpu_enable_peer_access(unsigned gpu, unsigned other)
{
    enable(gpu, other);
    enable(other, gpu);
}

bool mesh_gpu_is_ordinary(cu_pointer address, struct mesh_gpu_allocation *last)
{
    if (address - last->base < last->length)
        return last->is_ordinary;
    /* Legacy IPC can export exactly the memory that came from cuMemAlloc. */
    cu_enum attribute = MESH_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    unsigned can_export = 0;
    if (mesh_cuda.cuPointerGetAttributes(1, &attribute, &(void *){&can_export}, address) ||
        mesh_cuda.cuMemGetAddressRange_v2(&last->base, &last->length, address))
        *last = (struct mesh_gpu_allocation){0};
    else
        last->is_ordinary = can_export;
    return last->is_ordinary;
}
