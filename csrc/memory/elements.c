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
    uint64_t reach = length;
    for (unsigned i = 0; i < rank; i++)
        reach -= (axes[i].count - 1) * axes[i].bytes;
    qsort(axes, rank, sizeof *axes, by_stride);

    uint64_t run = reach; /* by now the size of one element */
    unsigned kept = 0;
    for (unsigned i = 0; i < rank; i++) {
        struct mesh_stride axis = {axes[i].count, axes[i].bytes, reach};
        reach += (axis.count - 1) * axis.bytes;
        if (!kept && axis.bytes <= run)
            run = reach;
        else if (axis.count > 1)
            axes[kept++] = axis;
    }
    if (!kept)
        return NULL;
    struct mesh_elements *elements = mesh_alloc_zeroed(sizeof *elements + kept * sizeof *axes);
    *elements = (struct mesh_elements){run, kept};
    memcpy(elements->axes, axes, kept * sizeof *axes);
    return elements;
}

/* How many bytes from `offset` on lie in one run, or 0 in a gap. Only the steps of a view that
 * interleaves with itself make the loop go round again. */
static uint64_t left_in_run(const struct mesh_elements *elements, unsigned rank, uint64_t offset)
{
    if (!rank)
        return elements->run - offset;
    const struct mesh_stride *axis = &elements->axes[rank - 1];
    uint64_t step = MESH_MIN(offset / axis->bytes, axis->count - 1), left = 0;
    for (offset -= step * axis->bytes; offset < axis->reach; offset += axis->bytes)
        if ((left = left_in_run(elements, rank - 1, offset)) || !step--)
            break;
    return left;
}

bool mesh_elements_cover(const struct mesh_elements *elements, uint64_t offset, uint64_t length)
{
    for (uint64_t end = offset + length, left; offset < end; offset += left)
        if (!(left = left_in_run(elements, elements->rank, offset)))
            return false;
    return true;
}
