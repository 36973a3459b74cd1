/* A packed rkey says which rails reach the region. One key for each chunk follows, for each of
 * those rails in turn. If a NIC has refused the region, the reason comes last, as text. */
#include "transports/rdma/memory.h"

#include <stdlib.h>
#include <string.h>

#include "link/peer.h"
#include "transports/rdma/affinity.h"
#include "transports/rdma/gpu.h"
#include "transports/rdma/host.h"

#define DETOUR_NOTE "some GPU memory avoids a NIC, because "

struct packed_rkey {
    uint64_t address, access_path;
    uint32_t reaching_rails, is_remappable;
    struct mesh_rdma_closeness closeness;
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

static struct mesh_rdma_memh *make_memh(const struct mesh_rdma_link *link,
                                        struct mesh_rdma_device *device, struct mesh_region *region,
                                        struct mesh_rdma_export *export)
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
        mesh_rdma_gpu_register(link, memh, region, access, export);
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

void mesh_rdma_register_on(struct mesh_rdma_link *link, struct mesh_region *region, uint32_t rails)
{
    struct mesh_rdma_memh *made[MESH_RDMA_MAX_RAILS], *unpinned = NULL;
    struct mesh_rdma_export export = {0};
    unsigned count = 0;
    pthread_mutex_lock(&region->memh_lock);
    MESH_RDMA_EACH_RAIL (rail, rails) {
        struct mesh_rdma_device *device = link->rails[rail].device;
        struct mesh_rdma_memh *memh = mesh_rdma_memh_of(region, device);
        for (unsigned i = 0; i < count; i++) /* Two rails may share a NIC. */
            if (made[i]->device == device)
                memh = made[i];
        if (!memh)
            memh = made[count++] = make_memh(link, device, region, &export);
        if (!unpinned && !region->gpu && memh->why_staged)
            unpinned = memh;
    }
    for (unsigned i = 0; i < count; i++) {
        if (unpinned)
            stage_like(made[i], unpinned);
        mesh_region_add_memh(region, &made[i]->memh);
    }
    pthread_mutex_unlock(&region->memh_lock);
    mesh_rdma_export_close(&export);
}

bool mesh_rdma_register(struct mesh_link *base, struct mesh_region *region,
                        struct mesh_error *error)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    uint32_t rails = mesh_rdma_all_rails(link);
    if (!region->gpu) {
        mesh_rdma_register_on(link, region, rails);
        return true;
    }
    const struct mesh_rdma_closeness *closeness = mesh_rdma_gpu_closeness(link, region->gpu, error);
    if (!closeness)
        return false;
    uint32_t for_writes = region->access & MESH_WRITE ? link->rails_near_peer_gpus : 0;
    /* A NIC that refuses drops out of the choice, so this ends. */
    do {
        uint32_t usable = mesh_rdma_all_rails(link) & ~mesh_rdma_refusing_rails(link, region);
        rails = mesh_rdma_offer_rails(usable, for_writes, closeness);
        mesh_rdma_register_on(link, region, rails);
    } while (mesh_rdma_reaching_rails(link, region, rails) != rails);
    return true;
}

uint32_t mesh_rdma_reaching_rails(const struct mesh_rdma_link *link, struct mesh_region *region,
                                  uint32_t among)
{
    uint32_t rails = 0;
    MESH_RDMA_EACH_RAIL (rail, among) {
        const struct mesh_rdma_memh *memh = mesh_rdma_memh_of(region, link->rails[rail].device);
        rails |= (uint32_t)(memh && memh->access_path != MESH_RDMA_STAGED) << rail;
    }
    return rails;
}

uint32_t mesh_rdma_refusing_rails(const struct mesh_rdma_link *link, struct mesh_region *region)
{
    uint32_t rails = 0;
    for (unsigned rail = 0; rail < link->rail_count; rail++) {
        const struct mesh_rdma_memh *memh = mesh_rdma_memh_of(region, link->rails[rail].device);
        rails |= (uint32_t)(memh && memh->access_path == MESH_RDMA_STAGED) << rail;
    }
    return rails;
}

enum mesh_rdma_access_path mesh_rdma_access_path_of(const struct mesh_rdma_link *link,
                                                    struct mesh_region *region, uint32_t rails)
{
    enum mesh_rdma_access_path access_path = rails ? MESH_RDMA_HOST : MESH_RDMA_STAGED;
    MESH_RDMA_EACH_RAIL (rail, rails)
        access_path =
            MESH_MAX(access_path, mesh_rdma_memh_of(region, link->rails[rail].device)->access_path);
    return access_path;
}

const char *mesh_rdma_note_refusal(struct mesh_rdma_link *link, struct mesh_region *region,
                                   bool is_staged)
{
    uint32_t rails = mesh_rdma_refusing_rails(link, region);
    if (!rails)
        return "";
    const char *why =
        mesh_rdma_memh_of(region, link->rails[__builtin_ctz(rails)].device)->why_staged;
    mesh_link_note(&link->link, "%shere, %s", is_staged ? MESH_RDMA_STAGING_NOTE : DETOUR_NOTE,
                   why);
    return why;
}

void *mesh_rdma_pack_rkey(struct mesh_link *base, struct mesh_region *region, size_t *length)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    uint32_t rails = mesh_rdma_reaching_rails(link, region, mesh_rdma_all_rails(link));
    if (!region->gpu && rails != mesh_rdma_all_rails(link))
        rails = 0;
    const char *refusal = mesh_rdma_note_refusal(link, region, !rails);
    *length = sizeof(struct packed_rkey) + strlen(refusal);
    MESH_RDMA_EACH_RAIL (rail, rails)
        *length +=
            mesh_rdma_memh_of(region, link->rails[rail].device)->chunk_count * sizeof(uint32_t);

    struct packed_rkey *packed = mesh_alloc_zeroed(*length);
    packed->address = (uintptr_t)region->base;
    packed->access_path = mesh_rdma_access_path_of(link, region, rails);
    packed->reaching_rails = rails;
    packed->is_remappable = region->backing != 0;
    if (region->gpu)
        packed->closeness = *atomic_load(&link->closeness_of_gpu[region->gpu]);
    uint32_t *next = packed->rkeys;
    MESH_RDMA_EACH_RAIL (rail, rails) {
        const struct mesh_rdma_memh *memh = mesh_rdma_memh_of(region, link->rails[rail].device);
        for (size_t i = 0; i < memh->chunk_count; i++)
            *next++ = memh->chunks[i]->rkey;
    }
    memcpy(next, refusal, strlen(refusal));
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
    uint32_t all = mesh_rdma_all_rails(link), rails = head.reaching_rails & all;
    uint64_t key_count = 0;
    MESH_RDMA_EACH_RAIL (rail, rails)
        key_count += count_chunks(remote->length, link->rails[rail].remote_chunk_bytes);
    size_t key_bytes = key_count * sizeof(uint32_t), text_at = sizeof head + key_bytes;
    /* Only GPU memory may be within reach of some rails and not of others. */
    if (length < text_at || key_count > length || head.access_path > MESH_RDMA_STAGED ||
        !rails != (head.access_path == MESH_RDMA_STAGED) ||
        (rails && rails != all && !remote->is_on_gpu)) {
        mesh_fail(error, MESH_REGISTRATION_FAILED, "the packed rkey of '%s' is malformed",
                  remote->name);
        return NULL;
    }
    if (length > text_at)
        mesh_link_note(base, "%sat '%s', %.*s", rails ? DETOUR_NOTE : MESH_RDMA_STAGING_NOTE,
                       base->peer->alias, (int)MESH_MIN(length - text_at, sizeof error->message),
                       (const char *)packed + text_at);
    struct mesh_rdma_rkey *rkey = mesh_alloc_zeroed(sizeof *rkey + key_bytes);
    rkey->rkey = (struct mesh_rkey){.release = release_rkey,
                                    .needs_remap_check = rails && head.is_remappable};
    rkey->address = head.address;
    rkey->access_path = (enum mesh_rdma_access_path)head.access_path;
    rkey->reaching_rails = rails;
    rkey->closeness = head.closeness;
    memcpy(rkey->keys, (const char *)packed + sizeof head, key_bytes);
    const uint32_t *rkeys = rkey->keys;
    MESH_RDMA_EACH_RAIL (rail, rails) {
        rkey->rails[rail].chunk_bytes = link->rails[rail].remote_chunk_bytes;
        rkey->rails[rail].rkeys = rkeys;
        rkeys += count_chunks(remote->length, rkey->rails[rail].chunk_bytes);
    }
    return &rkey->rkey;
}
