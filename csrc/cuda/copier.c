#include "cuda/copier.h"

#include <limits.h>
#include <stdlib.h>

enum {
    MOST_PINNED = 64, /* Staging buffers. A lane holds one only in the middle of a frame. */
    BATCH = 1024,
    LEAST_HEIGHT = 8, /* the fewest evenly spaced pieces that are worth a 2D copy */
};

struct mesh_copier {
    struct mesh_copier *next; /* the next in its pool */
    char *staging_buffer;
    bool is_pinned, has_failed;
    struct mesh_error error;
    cu_stream streams[MESH_MAX_GPUS];
    uint32_t busy_gpus;

    /* The copies that have not been started yet. */
    unsigned gpu;
    bool on_device;
    size_t count, lengths[BATCH];
    cu_pointer targets[BATCH], sources[BATCH];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* pools[true] holds the copiers with a pinned staging buffer, and pools[false] the others. */
static struct mesh_copier *pools[2];
/* Pinned buffers are never freed, because that would wait for the whole device. */
static atomic_uint pinned_count;

struct mesh_copier *mesh_copier_acquire(void)
{
    pthread_mutex_lock(&lock);
    struct mesh_copier **pool = &pools[pools[true] != NULL], *copier = *pool;
    if (copier)
        *pool = copier->next;
    pthread_mutex_unlock(&lock);
    return copier ? copier : mesh_alloc_zeroed(sizeof *copier);
}

bool mesh_copier_release(struct mesh_copier *copier, struct mesh_error *error)
{
    bool ok = mesh_copier_finish(copier, error);
    if (!copier->is_pinned) {
        free(copier->staging_buffer);
        copier->staging_buffer = NULL;
    }
    pthread_mutex_lock(&lock);
    copier->next = pools[copier->is_pinned];
    pools[copier->is_pinned] = copier;
    pthread_mutex_unlock(&lock);
    return ok;
}

/* The reason for a failure does not matter, since pageable memory also works, only more slowly. */
static bool allocate_pinned(struct mesh_copier *copier, unsigned gpu)
{
    void *memory;
    if (!mesh_gpu_push(gpu, NULL))
        return false;
    bool ok = !mesh_cuda.cuMemHostAlloc(&memory, MESH_STAGING_BYTES, MESH_CU_MEMHOSTALLOC_PORTABLE);
    mesh_cuda_pop();
    if (ok)
        copier->staging_buffer = memory;
    return ok;
}

char *mesh_copier_staging_buffer(struct mesh_copier *copier, unsigned gpu)
{
    if (copier->staging_buffer)
        return copier->staging_buffer;
    /* Waiting for a pinned buffer would let frozen peers, which keep theirs, stall all others. */
    copier->is_pinned =
        atomic_fetch_add(&pinned_count, 1) < MOST_PINNED && allocate_pinned(copier, gpu);
    if (!copier->is_pinned) {
        atomic_fetch_sub(&pinned_count, 1);
        copier->staging_buffer = mesh_alloc_zeroed(MESH_STAGING_BYTES);
    }
    return copier->staging_buffer;
}

void mesh_copier_add(struct mesh_copier *copier, unsigned gpu, char *target, const char *source,
                     size_t length, bool on_device)
{
    if (copier->count == BATCH || gpu != copier->gpu || on_device != copier->on_device)
        mesh_copier_start(copier);
    copier->gpu = gpu;
    copier->on_device = on_device;
    copier->targets[copier->count] = (uintptr_t)target;
    copier->sources[copier->count] = (uintptr_t)source;
    copier->lengths[copier->count++] = length;
}

/* Returns how many pieces from `first` on form the rows of one 2D copy. Between two ranges of
 * device memory the driver may refuse such a copy, so none is tried. */
static size_t rectangle_height(const struct mesh_copier *copier, size_t first)
{
    const cu_pointer *targets = copier->targets + first, *sources = copier->sources + first;
    const size_t *lengths = copier->lengths + first, most = copier->count - first;
    if (copier->on_device || most < LEAST_HEIGHT)
        return 1;
    cu_pointer target_pitch = targets[1] - targets[0], source_pitch = sources[1] - sources[0];
    if (MESH_MIN(target_pitch, source_pitch) < *lengths ||
        MESH_MAX(target_pitch, source_pitch) > INT_MAX)
        return 1;
    size_t count = 1;
    while (count < most && lengths[count] == *lengths &&
           targets[count] - targets[count - 1] == target_pitch &&
           sources[count] - sources[count - 1] == source_pitch)
        count++;
    return count;
}

/* The driver may refuse a rectangle whose rows lie in several allocations. */
static bool copy_rectangle(struct mesh_copier *copier, size_t first, size_t count, cu_stream stream)
{
    const cu_pointer *targets = copier->targets + first, *sources = copier->sources + first;
    struct cu_copy_2d copy = {
        .source = {.memory_type = MESH_CU_MEMORYTYPE_UNIFIED,
                   .device = sources[0],
                   .pitch = sources[1] - sources[0]},
        .target = {.memory_type = MESH_CU_MEMORYTYPE_UNIFIED,
                   .device = targets[0],
                   .pitch = targets[1] - targets[0]},
        .width = copier->lengths[first],
        .height = count,
    };
    return !mesh_cuda.cuMemcpy2DAsync_v2(&copy, stream);
}

static bool copy_scattered(struct mesh_copier *copier, size_t count, cu_stream stream)
{
    struct cu_copy_attributes attributes = {.source_order = MESH_CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    if (count > 1 && mesh_cuda.cuMemcpyBatchAsync)
        return MESH_CUDA(&copier->error, cuMemcpyBatchAsync, copier->targets, copier->sources,
                         copier->lengths, count, &attributes, &(size_t){0}, 1, &(size_t){0},
                         stream);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = MESH_CUDA(&copier->error, cuMemcpyAsync, copier->targets[i], copier->sources[i],
                       copier->lengths[i], stream);
    return ok;
}

static bool issue(struct mesh_copier *copier)
{
    cu_stream *stream = &copier->streams[copier->gpu];
    if (!*stream && !MESH_CUDA(&copier->error, cuStreamCreate, stream, MESH_CU_STREAM_NON_BLOCKING))
        return false;
    copier->busy_gpus |= 1u << copier->gpu;
    size_t scattered = 0; /* The pieces of no rectangle are gathered at the front. */
    for (size_t at = 0; at < copier->count;) {
        size_t count = rectangle_height(copier, at);
        if (count >= LEAST_HEIGHT && copy_rectangle(copier, at, count, *stream)) {
            at += count;
            continue;
        }
        for (size_t end = at + (count < LEAST_HEIGHT ? 1 : count); at < end; at++) {
            copier->targets[scattered] = copier->targets[at];
            copier->sources[scattered] = copier->sources[at];
            copier->lengths[scattered++] = copier->lengths[at];
        }
    }
    return copy_scattered(copier, scattered, *stream);
}

void mesh_copier_start(struct mesh_copier *copier)
{
    if (copier->count && !copier->has_failed) {
        copier->has_failed = !mesh_gpu_push(copier->gpu, &copier->error);
        if (!copier->has_failed) {
            copier->has_failed = !issue(copier);
            mesh_cuda_pop();
        }
    }
    copier->count = 0;
}

bool mesh_copier_finish(struct mesh_copier *copier, struct mesh_error *error)
{
    mesh_copier_start(copier);
    bool ok = !copier->has_failed;
    if (!ok)
        *error = copier->error;
    for (; copier->busy_gpus; copier->busy_gpus &= copier->busy_gpus - 1) {
        unsigned gpu = (unsigned)__builtin_ctz(copier->busy_gpus);
        if (mesh_gpu_push(gpu, error)) {
            ok &= MESH_CUDA(error, cuStreamSynchronize, copier->streams[gpu]);
            mesh_cuda_pop();
        } else {
            ok = false;
        }
    }
    copier->has_failed = false;
    return ok;
}
