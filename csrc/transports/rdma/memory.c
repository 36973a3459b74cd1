/* A grant is the region's address and reach, then unless it is staged, for each rail in turn one
 * rkey for each chunk. */
#include "transports/rdma/memory.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transports/rdma/bounce.h"
#include "transports/rdma/gpu.h"

struct grant {
    uint64_t address, reach;
    uint32_t rkeys[];
};

uint64_t mesh_rdma_chunk_bytes(const struct mesh_rdma_device *device)
{
    return MESH_MIN(device->limits.max_mr_size, UINT64_C(1) << 62);
}

static uint64_t count_chunks(uint64_t length, uint64_t chunk_bytes)
{
    return length / chunk_bytes + (length % chunk_bytes != 0);
}

void mesh_rdma_drop_chunks(struct mesh_rdma_pin *pin)
{
    for (size_t i = 0; i < pin->chunk_count; i++) {
        /* This fails only with memory windows bound, which we never make, or a dead device. */
        int code = ibv_dereg_mr(pin->chunks[i]);
        if (code)
            fprintf(stderr, "meshrdma: ibv_dereg_mr on %s failed: %s\n",
                    mesh_rdma_device_name(pin->device), strerror(code));
    }
    pin->chunk_count = 0;
}

static void release_pin(struct mesh_pin *base)
{
    struct mesh_rdma_pin *pin = (struct mesh_rdma_pin *)base;
    mesh_rdma_drop_chunks(pin);
    mesh_rdma_device_unref(pin->device);
    free(pin);
}

static struct mesh_rdma_pin *make_pin(struct mesh_rdma_device *device, struct mesh_region *region,
                                      struct mesh_error *error)
{
    /* Relaxed ordering is safe: a write counts as done only after a read has flushed it. */
    unsigned access = (unsigned)IBV_ACCESS_RELAXED_ORDERING |
                      (region->writable ? IBV_ACCESS_LOCAL_WRITE : 0) |
                      (region->access & MESH_READ ? IBV_ACCESS_REMOTE_READ : 0) |
                      (region->access & MESH_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0);
    uint64_t chunk_bytes = mesh_rdma_chunk_bytes(device);
    uint64_t count = count_chunks(region->length, chunk_bytes);
    struct mesh_rdma_pin *pin = mesh_alloc_zeroed(sizeof *pin + count * sizeof *pin->chunks);
    pin->pin = (struct mesh_pin){.owner = device, .release = release_pin};
    pin->device = mesh_rdma_device_ref(device);
    pin->chunk_bytes = chunk_bytes;
    if (region->gpu) {
        pin->numa_node = -1;
        mesh_rdma_gpu_pin(pin, region, access);
        return pin;
    }
    for (uint64_t at = 0; at < region->length; at += chunk_bytes) {
        struct ibv_mr *chunk = ibv_reg_mr(device->pd, region->base + at,
                                          MESH_MIN(chunk_bytes, region->length - at), access);
        if (!chunk) {
            mesh_rdma_fail_to_register(error, device, region->name, region->length, errno);
            release_pin(&pin->pin);
            return NULL;
        }
        pin->chunks[pin->chunk_count++] = chunk;
    }
    if (syscall(SYS_get_mempolicy, &pin->numa_node, NULL, 0, region->base,
                MPOL_F_NODE | MPOL_F_ADDR))
        pin->numa_node = -1;
    return pin;
}

bool mesh_rdma_pin(struct mesh_link *base, struct mesh_region *region, struct mesh_error *error)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    struct mesh_rdma_pin *made[MESH_RDMA_MAX_RAILS];
    unsigned count = 0;
    bool ok = true;
    pthread_mutex_lock(&region->pinning);
    for (unsigned rail = 0; ok && rail < link->rail_count; rail++) {
        struct mesh_rdma_device *device = link->rails[rail].device;
        if (mesh_region_pin(region, device))
            continue;
        made[count] = make_pin(device, region, error);
        ok = made[count] != NULL;
        count += ok;
    }
    /* All rails or none, so that a failure leaves nothing half registered. */
    for (unsigned i = 0; i < count; i++) {
        if (ok)
            mesh_region_add_pin(region, &made[i]->pin);
        else
            release_pin(&made[i]->pin);
    }
    pthread_mutex_unlock(&region->pinning);
    return ok &&
           (link->can_stage || mesh_rdma_reach_of(link, region) != MESH_RDMA_STAGED ||
            mesh_fail(error, MESH_REGISTRATION_FAILED,
                      "the NIC cannot reach the device memory of '%s', and this link was made "
                      "when neither end had a GPU; disconnect, and connect again",
                      region->name));
}

enum mesh_rdma_reach mesh_rdma_reach_of(const struct mesh_rdma_link *link,
                                        struct mesh_region *region)
{
    enum mesh_rdma_reach reach = MESH_RDMA_HOST;
    for (unsigned rail = 0; region->gpu && rail < link->rail_count; rail++)
        reach = MESH_MAX(
            reach,
            ((struct mesh_rdma_pin *)mesh_region_pin(region, link->rails[rail].device))->reach);
    return reach;
}

bool mesh_rdma_prepare(struct mesh_link *base, const struct mesh_plan *plan,
                       struct mesh_error *error)
{
    if (mesh_rdma_bounces(plan))
        return mesh_rdma_bounce_open((struct mesh_rdma_link *)base, error);
    for (size_t i = 0; i < plan->pair_count; i++)
        if (!mesh_rdma_pin(base, plan->pairs[i].local, error))
            return false;
    return true;
}

bool mesh_rdma_is_ready(struct mesh_link *base, const struct mesh_plan *plan)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    if (mesh_rdma_bounces(plan))
        return atomic_load(&link->bounce);
    for (size_t i = 0; i < plan->pair_count; i++)
        for (unsigned rail = 0; rail < link->rail_count; rail++)
            if (!mesh_region_pin(plan->pairs[i].local, link->rails[rail].device))
                return false;
    for (size_t i = 0; plan->gpus && !link->can_stage && i < plan->pair_count; i++)
        if (mesh_rdma_reach_of(link, plan->pairs[i].local) == MESH_RDMA_STAGED)
            return false; /* for `prepare` to refuse */
    return true;
}

void *mesh_rdma_grant(struct mesh_link *base, struct mesh_region *region, size_t *length)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    const struct mesh_rdma_pin *pins[MESH_RDMA_MAX_RAILS];
    enum mesh_rdma_reach reach = mesh_rdma_reach_of(link, region);
    unsigned rails = reach == MESH_RDMA_STAGED ? 0 : link->rail_count;
    *length = sizeof(struct grant);
    for (unsigned rail = 0; rail < rails; rail++) {
        pins[rail] = (struct mesh_rdma_pin *)mesh_region_pin(region, link->rails[rail].device);
        *length += pins[rail]->chunk_count * sizeof(uint32_t);
    }
    struct grant *grant = mesh_alloc_zeroed(*length);
    *grant = (struct grant){(uintptr_t)region->base, reach};
    uint32_t *rkey = grant->rkeys;
    for (unsigned rail = 0; rail < rails; rail++)
        for (size_t i = 0; i < pins[rail]->chunk_count; i++)
            *rkey++ = pins[rail]->chunks[i]->rkey;
    return grant;
}

static void release_binding(struct mesh_binding *binding)
{
    free(binding);
}

struct mesh_binding *mesh_rdma_bind(struct mesh_link *base, const struct mesh_remote *remote,
                                    const void *grant, size_t length, struct mesh_error *error)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)base;
    struct grant head = {0};
    memcpy(&head, grant, MESH_MIN(length, sizeof head));
    unsigned rails = head.reach == MESH_RDMA_STAGED ? 0 : link->rail_count;
    uint64_t key_count = 0;
    for (unsigned rail = 0; rail < rails; rail++)
        key_count += count_chunks(remote->length, link->rails[rail].remote_chunk_bytes);
    size_t key_bytes = key_count * sizeof(uint32_t);
    if (length != sizeof head + key_bytes || head.reach > MESH_RDMA_STAGED ||
        (!rails && !link->can_stage)) {
        mesh_fail(error, MESH_REGISTRATION_FAILED, "the grant of '%s' is malformed", remote->name);
        return NULL;
    }
    struct mesh_rdma_binding *binding = mesh_alloc_zeroed(sizeof *binding + key_bytes);
    binding->binding.release = release_binding;
    binding->address = head.address;
    binding->reach = (enum mesh_rdma_reach)head.reach;
    memcpy(binding->keys, (const char *)grant + sizeof head, key_bytes);
    const uint32_t *rkeys = binding->keys;
    for (unsigned rail = 0; rail < rails; rail++) {
        binding->rails[rail].chunk_bytes = link->rails[rail].remote_chunk_bytes;
        binding->rails[rail].rkeys = rkeys;
        rkeys += count_chunks(remote->length, binding->rails[rail].chunk_bytes);
    }
    return &binding->binding;
}
