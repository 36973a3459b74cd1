#include "transports/rdma/host.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/page_locks.h"
#include "base/shared_pages.h"
#include "cuda/driver.h"
#include "transports/rdma/memlock.h"

enum { PREFETCH_BYTES = 1024 * MESH_MIB }; /* The length of an advice has 32 bits. */

/* The memory handle for the lock on a region's pages, which all NICs share. */
struct page_lock {
    struct mesh_memh memh;
    struct mesh_region *region;
};

static const char page_lock_owner;

static void release_page_lock(struct mesh_memh *memh)
{
    struct mesh_region *region = ((struct page_lock *)memh)->region;
    atomic_store(&region->has_locked_pages, false);
    mesh_pages_unlock(region->base, region->length);
    free(memh);
}

static void keep_page_lock(struct mesh_region *region)
{
    struct page_lock lock = {{.owner = &page_lock_owner, .release = release_page_lock}, region};
    mesh_region_add_memh(region, mesh_alloc_copy(&lock, sizeof lock));
    /* mlock has no effect on hugetlbfs, or on a driver's mappings. */
    atomic_store(&region->has_locked_pages, mesh_pages_are_locked(region->base, region->length));
}

static bool register_chunks(struct mesh_rdma_memh *memh, const struct mesh_region *region,
                            unsigned access, struct mesh_error *error)
{
    struct mesh_rdma_device *device = memh->device;
    for (uint64_t at = 0; at < region->length; at += memh->chunk_bytes) {
        struct ibv_mr *chunk = ibv_reg_mr(device->pd, region->base + at,
                                          MESH_MIN(memh->chunk_bytes, region->length - at), access);
        if (!chunk)
            return mesh_rdma_fail_to_register(error, device, region->name, region->length, errno);
        memh->chunks[memh->chunk_count++] = chunk;
    }
    return true;
}

static bool pin(struct mesh_rdma_memh *memh, struct mesh_region *region, unsigned access,
                bool locks, struct mesh_error *error)
{
    struct mesh_rdma_device *device = memh->device;
    uint64_t cost = mesh_rdma_memlock_cost(region->base, region->length);
    if (!mesh_rdma_memlock_take(cost))
        return mesh_rdma_fail_to_register(error, device, region->name, region->length, ENOMEM);
    memh->memlock_cost = cost;
    if (!locks || mesh_region_memh(region, &page_lock_owner))
        return register_chunks(memh, region, access, error);
    struct mesh_error cause;
    if (!mesh_pages_lock(region->base, region->length, &cause))
        return mesh_fail(error, cause.status, "cannot lock the pages of '%s': %s", region->name,
                         cause.message);
    bool is_pinned = register_chunks(memh, region, access, error);
    if (is_pinned)
        keep_page_lock(region);
    else
        mesh_pages_unlock(region->base, region->length);
    return is_pinned;
}

/* A NIC's own page faults are far slower than the CPU's. Advice to write would dirty or copy every
 * page of a file, so the pages are faulted in for reading, and the NIC then takes them over with
 * whatever rights they have. */
static bool prefetch(const struct ibv_mr *chunk, const char *name, struct mesh_error *error)
{
    for (uint64_t at = 0; at < chunk->length; at += PREFETCH_BYTES) {
        struct ibv_sge range = {(uintptr_t)chunk->addr + at,
                                (uint32_t)MESH_MIN(PREFETCH_BYTES, chunk->length - at),
                                chunk->lkey};
        /* Advice is optional, so only pages that the NIC could never reach are a failure. */
        if (ibv_advise_mr(chunk->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH,
                          &range, 1) == EFAULT)
            return mesh_fail(error, MESH_REGISTRATION_FAILED,
                             "on-demand paging cannot reach the pages of '%s'", name);
        ibv_advise_mr(chunk->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH,
                      &range, 1);
    }
    return true;
}

static bool page_on_demand(struct mesh_rdma_memh *memh, const struct mesh_region *region,
                           unsigned access, struct mesh_error *error)
{
    const struct mesh_rdma_device *device = memh->device;
    const char *nic = mesh_rdma_device_name(device);
    if (!device->has_odp && device->pins == MESH_RDMA_PINS_NONE)
        return mesh_fail(error, MESH_REGISTRATION_FAILED,
                         "MESHRDMA_PIN is none, and %s has no usable on-demand paging", nic);
    if (!device->has_odp)
        return mesh_fail(error, MESH_REGISTRATION_FAILED,
                         "'%s' maps a file, shared memory or hugetlbfs, whose pages can be "
                         "replaced, and %s has no usable on-demand paging; use agent.empty, or set "
                         "MESHRDMA_PIN=all if nothing truncates or discards such memory",
                         region->name, nic);
    bool ok = register_chunks(memh, region, access | IBV_ACCESS_ON_DEMAND, error);
    for (size_t i = 0; ok && i < memh->chunk_count; i++)
        ok = prefetch(memh->chunks[i], region->name, error);
    return ok;
}

static bool try_to_register(struct mesh_rdma_memh *memh, struct mesh_region *region,
                            unsigned access, struct mesh_error *error)
{
    /* A region without a name lasts for one transfer or message, during which the program must
     * leave it alone. */
    if (mesh_region_is_temporary(region) || !*region->name || !region->length)
        return pin(memh, region, access, false, error);
    bool is_replaceable = memh->device->pins == MESH_RDMA_PINS_NONE;
    /* A GPU would keep the old pages too, so a program does not replace those that CUDA has. */
    if (memh->device->pins == MESH_RDMA_PINS_PRIVATE &&
        !mesh_cuda_has_pinned(region->base, region->length) &&
        !mesh_pages_find_shared(region->base, region->length, region->added_at, &is_replaceable,
                                error))
        return false;
    return is_replaceable ? page_on_demand(memh, region, access, error)
                          : pin(memh, region, access, true, error);
}

void mesh_rdma_host_register(struct mesh_rdma_memh *memh, struct mesh_region *region,
                             unsigned access)
{
    struct mesh_error error;
    if (!try_to_register(memh, region, access, &error)) {
        mesh_rdma_host_deregister(memh);
        memh->access_path = MESH_RDMA_STAGED;
        memh->why_staged = mesh_alloc_copy(error.message, strlen(error.message) + 1);
    } else if (syscall(SYS_get_mempolicy, &memh->numa_node, NULL, 0, region->base,
                       MPOL_F_NODE | MPOL_F_ADDR)) {
        memh->numa_node = -1;
    }
}

void mesh_rdma_host_deregister(struct mesh_rdma_memh *memh)
{
    mesh_rdma_drop_chunks(memh);
    mesh_rdma_memlock_give_back(memh->memlock_cost);
    memh->memlock_cost = 0;
}
