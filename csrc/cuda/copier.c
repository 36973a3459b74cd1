#include "cuda/copier.h"

#include <limits.h>

#include "cuda/peer_access.h"

enum {
    MOST_PINNED = 64, /* Staging buffers. A lane holds one only in the middle of a frame. */
    BATCH = 1024,
    LEAST_HEIGHT = 8, /* the fewest evenly spaced pieces that are worth a 2D copy */
};

struct mesh_copier {
    struct mesh_copier *next; /* the next in its pool */
    char *staging_buffer;
    bool has_failed;
    struct mesh_error error;
    cu_stream streams[MESH_MAX_GPUS];
    uint32_t busy_gpus;

    /* The copies that have not been started yet. */
    unsigned target_gpu, source_gpu;
    size_t count, lengths[BATCH];
    cu_pointer targets[BATCH], sources[BATCH];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* pools[true] holds the copiers with a staging buffer, and pools[false] the others. */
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
    struct mesh_copier **pool = &pools[copier->staging_buffer != NULL];
    pthread_mutex_lock(&lock);
    copier->next = *pool;
    *pool = copier;
    pthread_mutex_unlock(&lock);
    return ok;
}

/* The reason for a failure does not matter, since a lane also works without, only more slowly. */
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
    if (!copier->staging_buffer &&
        (atomic_fetch_add(&pinned_count, 1) >= MOST_PINNED || !allocate_pinned(copier, gpu)))
        atomic_fetch_sub(&pinned_count, 1);
    return copier->staging_buffer;
}

void mesh_copier_add(struct mesh_copier *copier, unsigned target_gpu, char *target,
                     unsigned source_gpu, const char *source, size_t length)
{
    if (copier->count == BATCH || target_gpu != copier->target_gpu ||
        source_gpu != copier->source_gpu)
        mesh_copier_start(copier);
    copier->target_gpu = target_gpu;
    copier->source_gpu = source_gpu;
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
    if ((copier->target_gpu && copier->source_gpu) || most < LEAST_HEIGHT)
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

static void move_piece(struct mesh_copier *copier, size_t to, size_t from)
{
    copier->targets[to] = copier->targets[from];
    copier->sources[to] = copier->sources[from];
    copier->lengths[to] = copier->lengths[from];
}

/* The pieces of ordinary memory share a call, and each of the others needs a peer copy. */
static bool copy_across_gpus(struct mesh_copier *copier, cu_stream stream)
{
    cu_context to = mesh_gpu_context(copier->target_gpu, &copier->error);
    cu_context from = mesh_gpu_context(copier->source_gpu, &copier->error);
    if (!to || !from)
        return false;
    mesh_gpu_enable_peer_access(copier->target_gpu, copier->source_gpu);
    struct mesh_gpu_allocation target = {0}, source = {0};
    size_t ordinary = 0;
    for (size_t at = 0; at < copier->count; at++)
        if (mesh_gpu_is_ordinary(copier->targets[at], &target) &&
            mesh_gpu_is_ordinary(copier->sources[at], &source))
            move_piece(copier, ordinary++, at);
        else if (!MESH_CUDA(&copier->error, cuMemcpyPeerAsync, copier->targets[at], to,
                            copier->sources[at], from, copier->lengths[at], stream))
            return false;
    return copy_scattered(copier, ordinary, stream);
}

static bool issue(struct mesh_copier *copier, unsigned gpu)
{
    cu_stream *stream = &copier->streams[gpu];
    if (!*stream && !MESH_CUDA(&copier->error, cuStreamCreate, stream, MESH_CU_STREAM_NON_BLOCKING))
        return false;
    copier->busy_gpus |= 1u << gpu;
    if (copier->source_gpu && copier->source_gpu != gpu)
        return copy_across_gpus(copier, *stream);
    size_t scattered = 0; /* The pieces of no rectangle are gathered at the front. */
    for (size_t at = 0; at < copier->count;) {
        size_t count = rectangle_height(copier, at);
        if (count >= LEAST_HEIGHT && copy_rectangle(copier, at, count, *stream)) {
            at += count;
            continue;
        }
        for (size_t end = at + (count < LEAST_HEIGHT ? 1 : count); at < end; at++)
            move_piece(copier, scattered++, at);
    }
    return copy_scattered(copier, scattered, *stream);
}

void mesh_copier_start(struct mesh_copier *copier)
{
    if (copier->count && !copier->has_failed) {
        unsigned gpu = copier->target_gpu ? copier->target_gpu : copier->source_gpu;
        copier->has_failed = !mesh_gpu_push(gpu, &copier->error);
        if (!copier->has_failed) {
            copier->has_failed = !issue(copier, gpu);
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
