#include "bytestream/staging.h"

/* Fewer bytes are not worth a driver call before the end of the frame. */
enum { LEAST_START = 256 * MESH_KIB };

static char *reserve(struct mesh_staging *staging, unsigned gpu, size_t length)
{
    if (!staging->copier) {
        staging->copier = mesh_copier_acquire();
        staging->buffer = mesh_copier_staging_buffer(staging->copier, gpu);
    }
    if (!staging->buffer)
        return NULL;
    char *place = staging->buffer + staging->used;
    staging->used += length;
    return place;
}

char *mesh_staging_fetch(struct mesh_staging *staging, unsigned gpu, const char *source,
                         size_t length)
{
    char *place = reserve(staging, gpu, length);
    if (place)
        mesh_copier_add(staging->copier, 0, place, gpu, source, length);
    return place;
}

char *mesh_staging_expect(struct mesh_staging *staging, unsigned gpu, char *target, size_t length,
                          size_t due)
{
    char *place = reserve(staging, gpu, length);
    if (place)
        staging->uploads[staging->count++] =
            (struct mesh_upload){target, place, (uint32_t)length, gpu, (uint32_t)due};
    return place;
}

void mesh_staging_advance(struct mesh_staging *staging, size_t arrived)
{
    struct mesh_upload *next = staging->uploads + staging->started;
    struct mesh_upload *const end = staging->uploads + staging->count;
    if (next == end || (arrived < end[-1].due && arrived < next->due - next->length + LEAST_START))
        return;
    for (; next < end && next->due - next->length < arrived; next++) {
        uint32_t ready = next->length - (uint32_t)(next->due - MESH_MIN(arrived, next->due));
        mesh_copier_add(staging->copier, next->gpu, next->target, 0, next->source, ready);
        next->target += ready;
        next->source += ready;
        if ((next->length -= ready))
            break;
    }
    staging->started = (unsigned)(next - staging->uploads);
    mesh_copier_start(staging->copier);
}

void mesh_staging_release(struct mesh_staging *staging)
{
    if (!staging->copier)
        return;
    /* Any copies that are left belong to a failed frame, so their errors do not matter. */
    mesh_copier_release(staging->copier, &(struct mesh_error){0});
    staging->copier = NULL;
    staging->used = staging->started = staging->count = 0;
}
