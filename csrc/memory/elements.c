#include "memory/elements.h"

#include <stdlib.h>
#include <string.h>

static int by_stride(const void *one, const void *other)
{
    const struct mesh_stride *a = one, *b = other;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

struct mesh_elements *mesh_elements_new(uint64_t length, struct mesh_stride *axes, unsigned rank)
{
    if (!length)
        return NULL;
    uint64_t span = length;
    for (unsigned i = 0; i < rank; i++)
        span -= (axes[i].count - 1) * axes[i].bytes;
    qsort(axes, rank, sizeof *axes, by_stride);

    uint64_t dense_bytes = span; /* By now this is the size of one element. */
    unsigned kept = 0;
    for (unsigned i = 0; i < rank; i++) {
        struct mesh_stride axis = {axes[i].count, axes[i].bytes, span};
        span += (axis.count - 1) * axis.bytes;
        if (!kept && axis.bytes <= dense_bytes)
            dense_bytes = span;
        else if (axis.count > 1)
            axes[kept++] = axis;
    }
    if (!kept)
        return NULL;
    struct mesh_elements *elements = mesh_alloc_zeroed(sizeof *elements + kept * sizeof *axes);
    *elements = (struct mesh_elements){dense_bytes, kept};
    memcpy(elements->axes, axes, kept * sizeof *axes);
    return elements;
}

/* Returns how many bytes from `offset` on lie in one dense block, or 0 in a gap. The loop repeats
 * only for a view whose steps interleave with each other. */
static uint64_t dense_bytes_at(const struct mesh_elements *elements, unsigned rank, uint64_t offset)
{
    if (!rank)
        return elements->dense_bytes - offset;
    const struct mesh_stride *axis = &elements->axes[rank - 1];
    uint64_t step = MESH_MIN(offset / axis->bytes, axis->count - 1), left = 0;
    for (offset -= step * axis->bytes; offset < axis->span; offset += axis->bytes)
        if ((left = dense_bytes_at(elements, rank - 1, offset)) || !step--)
            break;
    return left;
}

bool mesh_elements_cover(const struct mesh_elements *elements, uint64_t offset, uint64_t length)
{
    for (uint64_t end = offset + length, left; offset < end; offset += left)
        if (!(left = dense_bytes_at(elements, elements->rank, offset)))
            return false;
    return true;
}
