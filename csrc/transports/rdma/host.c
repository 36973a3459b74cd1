#include "transports/rdma/host.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/page_locks.h"
#include "transports/rdma/memlock.h"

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
                struct mesh_error *error)
{
    struct mesh_rdma_device *device = memh->device;
    uint64_t cost = mesh_rdma_memlock_cost(region->base, region->length);
    if (!mesh_rdma_memlock_take(cost))
        return mesh_rdma_fail_to_register(error, device, region->name, region->length, ENOMEM);
    memh->memlock_cost = cost;
    /* A temporary region lasts for one transfer, during which the program must leave it alone. */
    if (mesh_region_is_temporary(region) || !region->length ||
        mesh_region_memh(region, &page_lock_owner))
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

void mesh_rdma_host_register(struct mesh_rdma_memh *memh, struct mesh_region *region,
                             unsigned access)
{
    struct mesh_error error;
    if (!pin(memh, region, access, &error)) {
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
