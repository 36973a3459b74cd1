#include "stream/staging.h"

enum { LEAST_START = 256 * MR_KIB }; /* fewer bytes are not worth a driver call before the end */

static char *reserve(struct mr_staging *staging, unsigned gpu, size_t length)
{
    if (!staging->copier)
        staging->copier = mr_copier_take();
    char *place = mr_copier_stage(staging->copier, gpu) + staging->used;
    staging->used += length;
    return place;
}

char *mr_staging_fetch(struct mr_staging *staging, unsigned gpu, const char *source, size_t length)
{
    char *place = reserve(staging, gpu, length);
    mr_copier_add(staging->copier, gpu, place, source, length, false);
    return place;
}

char *mr_staging_expect(struct mr_staging *staging, unsigned gpu, char *target, size_t length,
                        size_t due)
{
    char *place = reserve(staging, gpu, length);
    staging->landings[staging->count++] =
        (struct mr_landing){target, place, (uint32_t)length, gpu, (uint32_t)due};
    return place;
}

void mr_staging_advance(struct mr_staging *staging, size_t arrived)
{
    struct mr_landing *next = staging->landings + staging->started;
    struct mr_landing *const end = staging->landings + staging->count;
    if (next == end || (arrived < end[-1].due && arrived < next->due - next->length + LEAST_START))
        return;
    for (; next < end && next->due - next->length < arrived; next++) {
        uint32_t ready = next->length - (uint32_t)(next->due - MR_MIN(arrived, next->due));
        mr_copier_add(staging->copier, next->gpu, next->target, next->source, ready, false);
        next->target += ready;
        next->source += ready;
        if ((next->length -= ready))
            break;
    }
    staging->started = (unsigned)(next - staging->landings);
    mr_copier_start(staging->copier);
}

bool mr_staging_settle(struct mr_staging *staging, struct mr_error *error)
{
    return mr_copier_finish(staging->copier, error);
}

void mr_staging_release(struct mr_staging *staging)
{
    if (!staging->copier)
        return;
    mr_copier_finish(staging->copier, &(struct mr_error){0}); /* any that are left have failed */
    mr_copier_give_back(staging->copier);
    staging->copier = NULL;
    staging->used = staging->started = staging->count = 0;
}
