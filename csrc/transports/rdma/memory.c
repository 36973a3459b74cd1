/* A packed rkey holds the region's address and access path. One key for each chunk follows, for
 * each rail in turn. If the region is staged, the reason follows instead, as text. */
#include "transports/rdma/memory.h"

#include <stdlib.h>
#include <string.h>

#include "link/peer.h"
#include "transports/rdma/gpu.h"
#include "transports/rdma/host.h"

#define STAGING_NOTE "the CPU copies some memory through bounce buffers, because "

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
    mesh_rdma_host_deregister(memh);
    mesh_rdma_device_unref(memh->device);
    free(memh->why_staged);
    free(memh);
}

static struct mesh_rdma_memh *make_memh(struct mesh_rdma_device *device, struct mesh_region *region)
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
    memh->numa_node = -1;
    if (region->gpu)
        mesh_rdma_gpu_register(memh, region, access);
    else
        mesh_rdma_host_register(memh, region, access);
    return memh;
}

/* A link stages a region that any of its rails cannot reach, so the others need not pin it. */
static void stage_like(struct mesh_rdma_memh *memh, const struct mesh_rdma_memh *staged)
{
    mesh_rdma_host_deregister(memh);
    memh->access_path = MESH_RDMA_STAGED;
    if (!memh->why_staged)
        memh->why_staged = mesh_alloc_copy(staged->why_staged, strlen(staged->why_staged) + 1);
}

bool mesh_rdma_register(struct mesh_link *base, struct mesh_region *region,
                        struct mesh_error *error)
{
    (void)error; /* Memory that cannot be registered is staged. */
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    struct mesh_rdma_memh *made[MESH_RDMA_MAX_RAILS], *unpinned = NULL;
    unsigned count = 0;
    pthread_mutex_lock(&region->memh_lock);
    for (unsigned rail = 0; rail < link->rail_count; rail++) {
        struct mesh_rdma_device *device = link->rails[rail].device;
        struct mesh_rdma_memh *memh = mesh_rdma_memh_of(region, device);
        if (!memh)
            memh = made[count++] = make_memh(device, region);
        if (!unpinned && !region->gpu && memh->why_staged)
            unpinned = memh;
    }
    for (unsigned i = 0; i < count; i++) {
        if (unpinned)
            stage_like(made[i], unpinned);
        mesh_region_add_memh(region, &made[i]->memh);
    }
    pthread_mutex_unlock(&region->memh_lock);
    return true;
}

enum mesh_rdma_access_path mesh_rdma_access_path_of(const struct mesh_rdma_link *link,
                                                    struct mesh_region *region)
{
    enum mesh_rdma_access_path access_path = MESH_RDMA_HOST;
    for (unsigned rail = 0; rail < link->rail_count; rail++)
        access_path =
            MESH_MAX(access_path, mesh_rdma_memh_of(region, link->rails[rail].device)->access_path);
    return access_path;
}

const char *mesh_rdma_note_staging(struct mesh_rdma_link *link, struct mesh_region *region)
{
    for (unsigned rail = 0; rail < link->rail_count; rail++) {
        const struct mesh_rdma_memh *memh = mesh_rdma_memh_of(region, link->rails[rail].device);
        if (memh && memh->why_staged) {
            mesh_link_note(&link->link, STAGING_NOTE "here, %s", memh->why_staged);
            return memh->why_staged;
        }
    }
    return "";
}

void *mesh_rdma_pack_rkey(struct mesh_link *base, struct mesh_region *region, size_t *length)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    const struct mesh_rdma_memh *memhs[MESH_RDMA_MAX_RAILS];
    enum mesh_rdma_access_path access_path = mesh_rdma_access_path_of(link, region);
    unsigned rails = access_path == MESH_RDMA_STAGED ? 0 : link->rail_count;
    const char *why_staged = rails ? "" : mesh_rdma_note_staging(link, region);
    *length = sizeof(struct packed_rkey) + strlen(why_staged);
    for (unsigned rail = 0; rail < rails; rail++) {
        memhs[rail] = mesh_rdma_memh_of(region, link->rails[rail].device);
        *length += memhs[rail]->chunk_count * sizeof(uint32_t);
    }
    struct packed_rkey *packed = mesh_alloc_zeroed(*length);
    *packed = (struct packed_rkey){(uintptr_t)region->base, access_path};
    memcpy(packed->rkeys, why_staged, strlen(why_staged));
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
    if ((rails ? length != sizeof head + key_bytes : length < sizeof head) ||
        head.access_path > MESH_RDMA_STAGED) {
        mesh_fail(error, MESH_REGISTRATION_FAILED, "the packed rkey of '%s' is malformed",
                  remote->name);
        return NULL;
    }
    if (!rails && length > sizeof head)
        mesh_link_note(base, STAGING_NOTE "at '%s', %.*s", base->peer->alias,
                       (int)MESH_MIN(length - sizeof head, sizeof error->message),
                       (const char *)packed + sizeof head);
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
