#include "transports/rdma/gpu.h"

#include <errno.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/mappings.h"
#include "cuda/driver.h"

/* Without this, the program's own "synchronous" copies could return before they land, and race with
 * the NIC. */
static bool make_copies_synchronous(const struct mesh_region *region)
{
    unsigned yes = 1, flags;
    if (!mesh_cuda.cuPointerSetAttribute(&yes, MESH_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                         (uintptr_t)region->base))
        return true;
    /* Remappable memory takes no attributes, so set the flag on the whole context. That call
     * contends with the program's kernel launches for the context's lock, so it is not repeated. */
    return mesh_cuda.cuCtxSetFlags && !mesh_cuda.cuCtxGetFlags(&flags) &&
           (flags & MESH_CU_CTX_SYNC_MEMOPS ||
            !mesh_cuda.cuCtxSetFlags(flags | MESH_CU_CTX_SYNC_MEMOPS));
}

/* The pages of managed memory migrate, and a NIC would go on using the old ones. */
static bool is_managed(const struct mesh_region *region)
{
    unsigned answer = 0;
    return mesh_cuda.cuPointerGetAttributes(1, &(cu_enum){MESH_CU_POINTER_ATTRIBUTE_IS_MANAGED},
                                            (void *[]){&answer}, (uintptr_t)region->base) ||
           answer;
}

static bool export_once(struct mesh_rdma_export *export, const struct mesh_gpu *gpu,
                        const struct mesh_region *region)
{
    if (export->is_tried)
        return export->is_open;
    struct mesh_pages pages = mesh_pages_of(region->base, region->length);
    export->is_tried = true;
    export->is_open =
        gpu->has_dma_buf
            ? MESH_CUDA(&export->failure, cuMemGetHandleForAddressRange, &export->fd, pages.start,
                        pages.end - pages.start, MESH_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0)
            : mesh_fail(&export->failure, MESH_REGISTRATION_FAILED,
                        "it needs NVIDIA's open kernel modules");
    return export->is_open;
}

void mesh_rdma_export_close(struct mesh_rdma_export *export)
{
    if (export->is_open)
        close(export->fd);
}

/* Without an export it uses peer memory. Returns 0 or an errno value. */
static int register_chunks(struct mesh_rdma_memh *memh, const struct mesh_region *region,
                           unsigned access, const struct mesh_rdma_export *export)
{
    struct ibv_pd *pd = memh->device->pd;
    uint64_t skipped = (uintptr_t)region->base - mesh_pages_of(region->base, region->length).start;
    for (uint64_t at = 0; at < region->length; at += memh->chunk_bytes) {
        uint64_t length = MESH_MIN(memh->chunk_bytes, region->length - at);
        char *start = region->base + at;
        struct ibv_mr *chunk = export ? ibv_reg_dmabuf_mr(pd, skipped + at, length,
                                                          (uintptr_t)start, export->fd, (int)access)
                                      : ibv_reg_mr(pd, start, length, access);
        if (!chunk) {
            int code = errno ? errno : EIO;
            mesh_rdma_drop_chunks(memh);
            return code;
        }
        memh->chunks[memh->chunk_count++] = chunk;
    }
    memh->access_path = export ? MESH_RDMA_DMA_BUF : MESH_RDMA_PEER_MEMORY;
    return 0;
}

static bool try_to_register(struct mesh_rdma_memh *memh, const struct mesh_gpu *gpu,
                            const struct mesh_region *region, unsigned access,
                            struct mesh_rdma_export *export, struct mesh_error *why)
{
    if (!gpu->orders_writes && !gpu->can_flush_writes)
        return mesh_fail(why, MESH_REGISTRATION_FAILED,
                         "the driver cannot make a NIC's writes visible to cuda:%u",
                         region->gpu - 1);
    if (is_managed(region))
        return mesh_fail(why, MESH_REGISTRATION_FAILED, "'%s' is managed memory", region->name);
    /* A NIC must get exactly the memory that the region has on record. */
    if (region->backing && (region->backing->has_holes || mesh_region_is_remapped(region)))
        return mesh_fail(why, MESH_REGISTRATION_FAILED,
                         "'%s' has not been wholly mapped ever since it was registered; register "
                         "only its mapped parts",
                         region->name);
    if (!make_copies_synchronous(region))
        return mesh_fail(
            why, MESH_REGISTRATION_FAILED,
            "the driver cannot set SYNC_MEMOPS on '%s'; use one for CUDA 12.1 or later",
            region->name);
    bool is_exported = export_once(export, gpu, region);
    int dma_buf = is_exported ? register_chunks(memh, region, access, export) : ENOTSUP;
    int peer_memory = dma_buf ? register_chunks(memh, region, access, NULL) : 0;
    return !peer_memory ||
           mesh_fail(why, MESH_REGISTRATION_FAILED,
                     "%s takes the GPU memory of '%s' neither as a dma-buf (%s) nor through "
                     "nvidia_peermem (%s)",
                     mesh_rdma_device_name(memh->device), region->name,
                     is_exported ? strerror(dma_buf) : export->failure.message,
                     strerror(peer_memory));
}

void mesh_rdma_gpu_register(const struct mesh_rdma_link *link, struct mesh_rdma_memh *memh,
                            const struct mesh_region *region, unsigned access,
                            struct mesh_rdma_export *export)
{
    struct mesh_error why;
    const struct mesh_gpu *gpu = NULL;
    if (!link->is_gpudirect_off)
        gpu = mesh_gpu_push(region->gpu, &why);
    else
        mesh_fail(&why, MESH_REGISTRATION_FAILED, "MESHRDMA_GPUDIRECT is 0");
    if (!gpu || !try_to_register(memh, gpu, region, access, export, &why)) {
        memh->access_path = MESH_RDMA_STAGED;
        memh->why_staged = mesh_alloc_copy(why.message, strlen(why.message) + 1);
    }
    if (gpu)
        mesh_cuda_pop();
}

const struct mesh_rdma_closeness *mesh_rdma_gpu_closeness(struct mesh_rdma_link *link, unsigned gpu,
                                                          struct mesh_error *error)
{
    static const struct mesh_rdma_closeness unknown;
    const struct mesh_rdma_closeness *found = atomic_load(&link->closeness_of_gpu[gpu]);
    struct mesh_gpu facts;
    if (found || !mesh_gpu_describe(gpu, &facts, error))
        return found;
    found = &unknown;
    for (unsigned i = 0; i < link->gpu_count; i++)
        if (!strcasecmp(link->gpus[i].bus_id, facts.bus_id))
            found = &link->gpus[i].closeness;
    atomic_store(&link->closeness_of_gpu[gpu], found);
    return found;
}

bool mesh_rdma_gpu_flush(uint32_t gpus, struct mesh_error *error)
{
    bool ok = true;
    for (; ok && gpus; gpus &= gpus - 1) {
        const struct mesh_gpu *gpu = mesh_gpu_push((unsigned)__builtin_ctz(gpus), error);
        if (!gpu)
            return false;
        ok =
            gpu->orders_writes || MESH_CUDA(error, cuFlushGPUDirectRDMAWrites,
                                            MESH_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                            MESH_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
        mesh_cuda_pop();
    }
    return ok;
}
