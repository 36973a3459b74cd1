#include "transports/shm/device.h"

#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "cuda/copier.h"
#include "transports/shm/shm.h"

/* The kernel's random bytes tell programs apart, and the pid a forked child from its parent. */
static uint64_t this_process(void)
{
    uint64_t words[2];
    memcpy(words, (const void *)getauxval(AT_RANDOM), sizeof words);
    return ((words[0] ^ words[1]) * UINT64_C(0x9e3779b97f4a7c15) >> 24 << 24) + (uint64_t)getpid();
}

void mesh_device_grant(const struct mesh_region *region, struct mesh_device_grant *grant)
{
    struct mesh_error unused; /* without a handle, as of remappable memory, the region is staged */
    cu_pointer address = (uintptr_t)region->base, base;
    size_t length;
    grant->process = this_process();
    if (!region->length || !mesh_gpu_enter(region->gpu, &unused))
        return;
    grant->has_handle = !mesh_cuda.cuMemGetAddressRange_v2(&base, &length, address) &&
                        mesh_range_fits(address - base, region->length, length) &&
                        !mesh_cuda.cuIpcGetMemHandle(&grant->handle, base);
    grant->offset = grant->has_handle ? address - base : 0;
    mesh_gpu_leave();
}

static void unmap(unsigned gpu, cu_pointer base)
{
    if (base && mesh_gpu_enter(gpu, &(struct mesh_error){0})) { /* or it died with its context */
        mesh_cuda.cuIpcCloseMemHandle(base);
        mesh_gpu_leave();
    }
}

void mesh_device_unbind(struct mesh_device_binding *binding)
{
    unmap(binding->gpu, binding->base);
}

/* Null unless both sides are on a device. */
static struct mesh_shm_binding *binding_of(const struct mesh_pair *pair)
{
    bool both = pair->local->gpu && pair->remote->is_on_gpu;
    return both ? (struct mesh_shm_binding *)pair->remote->binding : NULL;
}

static bool is_own(const struct mesh_shm_binding *binding)
{
    return binding->device.grant.process == this_process();
}

static bool needs_mapping(const struct mesh_shm_binding *binding)
{
    return binding && binding->device.grant.has_handle && !binding->device.gpu && !is_own(binding);
}

bool mesh_device_is_ready(struct mesh_link *link, const struct mesh_plan *plan)
{
    (void)link;
    for (size_t i = 0; plan->gpus && i < plan->pair_count; i++)
        if (needs_mapping(binding_of(&plan->pairs[i])))
            return false;
    return true;
}

/* The binding may end whenever the peer's lock is not held. */
static void map(struct mesh_link *link, const struct mesh_pair *pair)
{
    struct mesh_peer *peer = link->peer;
    unsigned gpu = pair->local->gpu;
    struct cu_ipc_handle handle;
    cu_pointer base = 0;
    pthread_mutex_lock(&peer->lock);
    bool is_due = peer->link == link && needs_mapping(binding_of(pair));
    if (is_due)
        handle = binding_of(pair)->device.grant.handle;
    pthread_mutex_unlock(&peer->lock);
    if (!is_due)
        return;

    if (mesh_gpu_enter(gpu, &(struct mesh_error){0})) {
        if (mesh_cuda.cuIpcOpenMemHandle_v2(&base, handle, MESH_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
            base = 0;
        mesh_gpu_leave();
    }
    pthread_mutex_lock(&peer->lock);
    if ((is_due = peer->link == link && needs_mapping(binding_of(pair)))) {
        binding_of(pair)->device.gpu = gpu;
        binding_of(pair)->device.base = base;
    }
    pthread_mutex_unlock(&peer->lock);
    if (!is_due)
        unmap(gpu, base);
}

bool mesh_device_prepare(struct mesh_link *link, const struct mesh_plan *plan,
                         struct mesh_error *error)
{
    (void)error;
    for (size_t i = 0; plan->gpus && i < plan->pair_count; i++)
        map(link, &plan->pairs[i]);
    return true;
}

bool mesh_device_can_copy(const struct mesh_plan *plan)
{
    for (const struct mesh_pair *pair = plan->pairs; pair < plan->pairs + plan->pair_count;
         pair++) {
        const struct mesh_shm_binding *binding = binding_of(pair);
        if (!binding ||
            !(is_own(binding) || (binding->device.base && binding->device.gpu == pair->local->gpu)))
            return false;
    }
    return true;
}

const char *mesh_device_path(struct mesh_link *link, const struct mesh_plan *plan, int queue)
{
    (void)link;
    if (queue != MESH_QUEUE_DEVICE_EXPRESS && queue != MESH_QUEUE_DEVICE_BULK)
        return NULL;
    return is_own(binding_of(plan->pairs)) ? "cuda-direct" : "cuda-ipc";
}

bool mesh_device_copy(const struct mesh_slice *slice, struct mesh_error *error)
{
    struct mesh_copier *copier = mesh_copier_take();
    bool reads = slice->transfer->plan.op == MESH_READ;
    struct mesh_piece piece;
    for (struct mesh_walk walk = mesh_slice_walk(slice); mesh_walk_next(&walk, &piece);) {
        const struct mesh_shm_binding *remote = binding_of(piece.pair);
        uint64_t start = remote->device.base ? remote->device.base + remote->device.grant.offset
                                             : remote->address;
        char *here = mesh_piece_local(&piece), *there = (char *)(start + piece.remote_offset);
        mesh_copier_add(copier, piece.pair->local->gpu, reads ? here : there, reads ? there : here,
                        piece.length, true);
    }
    bool ok = mesh_copier_finish(copier, error);
    mesh_copier_give_back(copier);
    return ok;
}
