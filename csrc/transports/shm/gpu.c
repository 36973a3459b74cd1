#include "transports/shm/gpu.h"

#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "cuda/copier.h"
#include "transports/shm/gpu_mappings.h"

/* Identifies this process. The kernel's random bytes tell programs apart, and the pid tells a
 * forked child from its parent. */
static uint64_t this_process(void)
{
    uint64_t words[2];
    memcpy(words, (const void *)getauxval(AT_RANDOM), sizeof words);
    return ((words[0] ^ words[1]) * UINT64_C(0x9e3779b97f4a7c15) >> 24 << 24) + (uint64_t)getpid();
}

void mesh_shm_gpu_pack_rkey(const struct mesh_region *region,
                            struct mesh_shm_gpu_packed_rkey *packed)
{
    /* A region without an IPC handle, such as remappable memory, is staged. */
    cu_pointer address = (uintptr_t)region->base, base;
    size_t length;
    packed->process = this_process();
    packed->gpu = region->gpu;
    if (!region->length || !mesh_gpu_push(region->gpu, NULL))
        return;
    packed->has_handle = !mesh_cuda.cuMemGetAddressRange_v2(&base, &length, address) &&
                         mesh_range_fits(address - base, region->length, length) &&
                         !mesh_cuda.cuIpcGetMemHandle(&packed->handle, base);
    packed->offset = packed->has_handle ? address - base : 0;
    mesh_cuda_pop();
}

/* Returns null unless both sides are on a GPU. */
static struct mesh_shm_rkey *rkey_of(const struct mesh_pair *pair)
{
    bool both = pair->local->gpu && pair->remote->is_on_gpu;
    return both ? (struct mesh_shm_rkey *)pair->remote->rkey : NULL;
}

static bool is_own(const struct mesh_shm_rkey *rkey)
{
    const struct mesh_shm_gpu_packed_rkey *packed = &rkey->device.packed;
    return packed->process == this_process() && packed->gpu < MESH_MAX_GPUS;
}

static bool needs_mapping(const struct mesh_pair *pair)
{
    const struct mesh_shm_rkey *rkey = rkey_of(pair);
    return rkey && rkey->device.packed.has_handle && !is_own(rkey) &&
           !(rkey->device.mappings && rkey->device.mappings->tried >> pair->local->gpu & 1);
}

/* Returns where the pair's local GPU has mapped the remote allocation, or 0. */
static cu_pointer mapping_of(const struct mesh_pair *pair)
{
    const struct mesh_shm_mappings *mappings = rkey_of(pair)->device.mappings;
    return mappings ? mappings->bases[pair->local->gpu] : 0;
}

bool mesh_shm_gpu_is_ready(struct mesh_link *link, const struct mesh_plan *plan)
{
    (void)link;
    for (size_t i = 0; plan->gpus && i < plan->pair_count; i++)
        if (needs_mapping(&plan->pairs[i]))
            return false;
    return true;
}

/* Opens the region's IPC handle. The rkey may be dropped whenever the peer's lock is not held. */
static void map(struct mesh_link *link, const struct mesh_pair *pair)
{
    pthread_mutex_lock(&link->peer->lock);
    if (link->peer->link == link && needs_mapping(pair)) {
        struct mesh_shm_gpu_rkey *device = &rkey_of(pair)->device;
        if (!device->mappings)
            device->mappings = mesh_shm_mappings_new((struct mesh_shm_link *)link);
        mesh_shm_mappings_open(device->mappings, pair->local->gpu, device->packed.handle);
    }
    pthread_mutex_unlock(&link->peer->lock);
}

bool mesh_shm_gpu_prepare(struct mesh_link *link, const struct mesh_plan *plan,
                          struct mesh_error *error)
{
    (void)error;
    for (size_t i = 0; plan->gpus && i < plan->pair_count; i++)
        map(link, &plan->pairs[i]);
    return true;
}

bool mesh_shm_gpu_can_copy(const struct mesh_plan *plan)
{
    for (const struct mesh_pair *pair = plan->pairs; pair < plan->pairs + plan->pair_count;
         pair++) {
        const struct mesh_shm_rkey *rkey = rkey_of(pair);
        if (!rkey || !(is_own(rkey) || mapping_of(pair)))
            return false;
    }
    return true;
}

const char *mesh_shm_gpu_path(struct mesh_link *link, const struct mesh_plan *plan, int queue)
{
    (void)link;
    if (queue != MESH_QUEUE_DEVICE_EXPRESS && queue != MESH_QUEUE_DEVICE_BULK)
        return NULL;
    return is_own(rkey_of(plan->pairs)) ? "cuda-direct" : "cuda-ipc";
}

bool mesh_shm_gpu_copy(const struct mesh_slice *slice, struct mesh_error *error)
{
    struct mesh_copier *copier = mesh_copier_acquire();
    bool reads = slice->op == MESH_READ;
    struct mesh_piece piece;
    for (struct mesh_iter iter = mesh_slice_iter(slice); mesh_iter_next(&iter, &piece);) {
        const struct mesh_shm_rkey *remote = rkey_of(piece.pair);
        cu_pointer mapping = mapping_of(piece.pair);
        uint64_t start = mapping ? mapping + remote->device.packed.offset : remote->address;
        char *here = mesh_piece_local(&piece), *there = (char *)(start + piece.remote_offset);
        unsigned gpu = piece.pair->local->gpu,
                 gpu_there = mapping ? gpu : remote->device.packed.gpu;
        if (reads)
            mesh_copier_add(copier, gpu, here, gpu_there, there, piece.length);
        else
            mesh_copier_add(copier, gpu_there, there, gpu, here, piece.length);
    }
    return mesh_copier_release(copier, error);
}
