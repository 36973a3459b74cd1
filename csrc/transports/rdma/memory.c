/* A packed rkey holds the region's address and access path. Unless the region is staged, one key
 * for each chunk follows, for each rail in turn. */
#include "transports/rdma/memory.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transports/rdma/gpu.h"

struct packed_rkey {
    uint64_t address, access_path;
    uint32_t rkeys[];
};

static uint64_t count_chunks(uint64_t length, uint64_t chunk_bytes)
{
    return length / chunk_bytes + (length % chunk_bytes != 0);
}

static void release_memh(struct mesh_memh *base)
{
    struct mesh_rdma_memh *memh = (struct mesh_rdma_memh *)base;
    mesh_rdma_drop_chunks(memh);
    mesh_rdma_device_unref(memh->device);
    free(memh);
}

static struct mesh_rdma_memh *make_memh(struct mesh_rdma_device *device, struct mesh_region *region,
                                        struct mesh_error *error)
{
    /* Relaxed ordering is safe: a write counts as done only after a read has flushed it. */
    unsigned access = (unsigned)IBV_ACCESS_RELAXED_ORDERING |
                      (region->writable ? IBV_ACCESS_LOCAL_WRITE : 0) |
                      (region->access & MESH_READ ? IBV_ACCESS_REMOTE_READ : 0) |
                      (region->access & MESH_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0);
    uint64_t chunk_bytes = mesh_rdma_chunk_bytes(device);
    uint64_t count = count_chunks(region->length, chunk_bytes);
    struct mesh_rdma_memh *memh = mesh_alloc_zeroed(sizeof *memh + count * sizeof *memh->chunks);
    memh->memh = (struct mesh_memh){.owner = device, .release = release_memh};
    memh->device = mesh_rdma_device_ref(device);
    memh->chunk_bytes = chunk_bytes;
    if (region->gpu) {
        memh->numa_node = -1;
        mesh_rdma_gpu_register(memh, region, access);
        return memh;
    }
    for (uint64_t at = 0; at < region->length; at += chunk_bytes) {
        struct ibv_mr *chunk = ibv_reg_mr(device->pd, region->base + at,
                                          MESH_MIN(chunk_bytes, region->length - at), access);
        if (!chunk) {
            mesh_rdma_fail_to_register(error, device, region->name, region->length, errno);
            release_memh(&memh->memh);
            return NULL;
        }
        memh->chunks[memh->chunk_count++] = chunk;
    }
    if (syscall(SYS_get_mempolicy, &memh->numa_node, NULL, 0, region->base,
                MPOL_F_NODE | MPOL_F_ADDR))
        memh->numa_node = -1;
    return memh;
}

bool mesh_rdma_register(struct mesh_link *base, struct mesh_region *region,
                        struct mesh_error *error)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    struct mesh_rdma_memh *made[MESH_RDMA_MAX_RAILS];
    unsigned count = 0;
    bool ok = true;
    pthread_mutex_lock(&region->memh_lock);
    for (unsigned rail = 0; ok && rail < link->rail_count; rail++) {
        struct mesh_rdma_device *device = link->rails[rail].device;
        if (mesh_rdma_memh_of(region, device))
            continue;
        made[count] = make_memh(device, region, error);
        ok = made[count] != NULL;
        count += ok;
    }
    /* Keep the handles of all rails or of none, so that a failure leaves nothing half
     * registered. */
    for (unsigned i = 0; i < count; i++) {
        if (ok)
            mesh_region_add_memh(region, &made[i]->memh);
        else
            release_memh(&made[i]->memh);
    }
    pthread_mutex_unlock(&region->memh_lock);
    return ok &&
           (link->can_stage || mesh_rdma_access_path_of(link, region) != MESH_RDMA_STAGED ||
            mesh_fail(error, MESH_REGISTRATION_FAILED,
                      "the NIC cannot reach the device memory of '%s', and this link was made "
                      "when neither end had a GPU; disconnect, and connect again",
                      region->name));
}

enum mesh_rdma_access_path mesh_rdma_access_path_of(const struct mesh_rdma_link *link,
                                                    struct mesh_region *region)
{
    enum mesh_rdma_access_path access_path = MESH_RDMA_HOST;
    for (unsigned rail = 0; region->gpu && rail < link->rail_count; rail++)
        access_path =
            MESH_MAX(access_path, mesh_rdma_memh_of(region, link->rails[rail].device)->access_path);
    return access_path;
}

void *mesh_rdma_pack_rkey(struct mesh_link *base, struct mesh_region *region, size_t *length)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    const struct mesh_rdma_memh *memhs[MESH_RDMA_MAX_RAILS];
    enum mesh_rdma_access_path access_path = mesh_rdma_access_path_of(link, region);
    unsigned rails = access_path == MESH_RDMA_STAGED ? 0 : link->rail_count;
    *length = sizeof(struct packed_rkey);
    for (unsigned rail = 0; rail < rails; rail++) {
        memhs[rail] = mesh_rdma_memh_of(region, link->rails[rail].device);
        *length += memhs[rail]->chunk_count * sizeof(uint32_t);
    }
    struct packed_rkey *packed = mesh_alloc_zeroed(*length);
    *packed = (struct packed_rkey){(uintptr_t)region->base, access_path};
    uint32_t *next = packed->rkeys;
    for (unsigned rail = 0; rail < rails; rail++)
        for (size_t i = 0; i < memhs[rail]->chunk_count; i++)
            *next++ = memhs[rail]->chunks[i]->rkey;
    return packed;
}

static void release_rkey(struct mesh_rkey *rkey)
{
    free(rkey);
}

struct mesh_rkey *mesh_rdma_unpack_rkey(struct mesh_link *base, const struct mesh_remote *remote,
                                        const void *packed, size_t length, struct mesh_error *error)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    struct packed_rkey head = {0};
    memcpy(&head, packed, MESH_MIN(length, sizeof head));
    unsigned rails = head.access_path == MESH_RDMA_STAGED ? 0 : link->rail_count;
    uint64_t key_count = 0;
    for (unsigned rail = 0; rail < rails; rail++)
        key_count += count_chunks(remote->length, link->rails[rail].remote_chunk_bytes);
    size_t key_bytes = key_count * sizeof(uint32_t);
    if (length != sizeof head + key_bytes || head.access_path > MESH_RDMA_STAGED ||
        (!rails && !link->can_stage)) {
        mesh_fail(error, MESH_REGISTRATION_FAILED, "the packed rkey of '%s' is malformed",
                  remote->name);
        return NULL;
    }
    struct mesh_rdma_rkey *rkey = mesh_alloc_zeroed(sizeof *rkey + key_bytes);
    rkey->rkey.release = release_rkey;
    rkey->address = head.address;
    rkey->access_path = (enum mesh_rdma_access_path)head.access_path;
    memcpy(rkey->keys, (const char *)packed + sizeof head, key_bytes);
    const uint32_t *rkeys = rkey->keys;
    for (unsigned rail = 0; rail < rails; rail++) {
        rkey->rails[rail].chunk_bytes = link->rails[rail].remote_chunk_bytes;
        rkey->rails[rail].rkeys = rkeys;
        rkeys += count_chunks(remote->length, rkey->rails[rail].chunk_bytes);
    }
    return &rkey->rkey;
}
