#include "transports/rdma/gpu.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cuda/driver.h"

/* Without this, the program's own "synchronous" copies could return before they land, and race with
 * the NIC. */
static bool make_copies_synchronous(const struct mesh_region *region)
{
    unsigned yes = 1, flags;
    if (!mesh_cuda.cuPointerSetAttribute(&yes, MESH_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                         (uintptr_t)region->base))
        return true;
    /* Remappable memory takes no attributes, so set the flag on the whole context. */
    return mesh_cuda.cuCtxSetFlags && !mesh_cuda.cuCtxGetFlags(&flags) &&
           !mesh_cuda.cuCtxSetFlags(flags | MESH_CU_CTX_SYNC_MEMOPS);
}

/* The pages of managed memory migrate, and a NIC would go on using the old ones. */
static bool is_managed(const struct mesh_region *region)
{
    unsigned answer = 0;
    return mesh_cuda.cuPointerGetAttributes(1, &(cu_enum){MESH_CU_POINTER_ATTRIBUTE_IS_MANAGED},
                                            (void *[]){&answer}, (uintptr_t)region->base) ||
           answer;
}

static struct ibv_mr *register_dma_buf(struct ibv_pd *pd, char *start, uint64_t length,
                                       unsigned access)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE), skipped = (uintptr_t)start % page;
    uint64_t rounded = (skipped + length + page - 1) / page * page;
    int fd;
    if (mesh_cuda.cuMemGetHandleForAddressRange(&fd, (uintptr_t)start - skipped, rounded,
                                                MESH_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0))
        return NULL;
    struct ibv_mr *chunk =
        ibv_reg_dmabuf_mr(pd, skipped, length, (uintptr_t)start, fd, (int)access);
    close(fd); /* The MR keeps the buffer alive. */
    return chunk;
}

static bool register_all(struct mesh_rdma_memh *memh, const struct mesh_region *region,
                         unsigned access, bool by_dma_buf)
{
    for (uint64_t at = 0; at < region->length; at += memh->chunk_bytes) {
        struct ibv_pd *pd = memh->device->pd;
        uint64_t length = MESH_MIN(memh->chunk_bytes, region->length - at);
        struct ibv_mr *chunk = by_dma_buf ? register_dma_buf(pd, region->base + at, length, access)
                                          : ibv_reg_mr(pd, region->base + at, length, access);
        if (!chunk) {
            mesh_rdma_drop_chunks(memh);
            return false;
        }
        memh->chunks[memh->chunk_count++] = chunk;
    }
    return true;
}

/* Returns how many levels of the PCI tree the NIC and the GPU share. */
static unsigned closeness(const struct mesh_rdma_device *device, const struct mesh_gpu *gpu)
{
    char link[PATH_MAX], nic[PATH_MAX], gpu_folder[PATH_MAX];
    snprintf(link, sizeof link, "%s/device", device->context->device->ibdev_path);
    if (!realpath(link, nic))
        return 0;
    int length = snprintf(link, sizeof link, "/sys/bus/pci/devices/%s", gpu->bus_id);
    for (int i = 0; i < length; i++)
        link[i] = (char)tolower(link[i]);
    if (!realpath(link, gpu_folder))
        return 0;
    unsigned levels = 0;
    for (size_t i = 0; nic[i] && nic[i] == gpu_folder[i]; i++)
        levels += nic[i] == '/';
    return levels;
}

void mesh_rdma_gpu_register(struct mesh_rdma_memh *memh, const struct mesh_region *region,
                            unsigned access)
{
    memh->access_path = MESH_RDMA_STAGED;
    const struct mesh_gpu *gpu = mesh_gpu_push(region->gpu, NULL);
    if (!gpu)
        return; /* Staging meets the same error, and reports it. */
    if ((gpu->orders_writes || gpu->can_flush_writes) && !is_managed(region) &&
        make_copies_synchronous(region)) {
        if (gpu->has_dma_buf && register_all(memh, region, access, true))
            memh->access_path = MESH_RDMA_DMA_BUF;
        else if (register_all(memh, region, access, false))
            memh->access_path = MESH_RDMA_PEER_MEMORY;
        memh->closeness = closeness(memh->device, gpu);
    }
    mesh_cuda_pop();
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
