#include "link/deadlines.h"

#include <stdlib.h>

#include "link/context.h"
#include "link/transfer.h"

/* These three need the lock. */

static void put(struct mesh_deadlines *deadlines, size_t index, struct mesh_deadline entry)
{
    deadlines->heap[index] = entry;
    entry.transfer->heap_index = index;
}

/* Moves the hole at `index` up or down to where `entry` belongs, and fills it. */
static void sift(struct mesh_deadlines *deadlines, size_t index, struct mesh_deadline entry)
{
    const struct mesh_deadline *heap = deadlines->heap;
    for (; index > 1 && heap[index / 2].at > entry.at; index /= 2)
        put(deadlines, index, heap[index / 2]);
    for (size_t child; (child = 2 * index) <= deadlines->count; index = child) {
        child += child < deadlines->count && heap[child + 1].at < heap[child].at;
        if (heap[child].at >= entry.at)
            break;
        put(deadlines, index, heap[child]);
    }
    put(deadlines, index, entry);
}

static void take_out(struct mesh_deadlines *deadlines, struct mesh_transfer *transfer)
{
    struct mesh_deadline last = deadlines->heap[deadlines->count--];
    if (last.transfer != transfer)
        sift(deadlines, transfer->heap_index, last);
    transfer->heap_index = 0;
}

void mesh_deadlines_add(struct mesh_context *context, struct mesh_transfer *transfer, uint64_t at)
{
    struct mesh_deadlines *deadlines = &context->deadlines;
    pthread_mutex_lock(&deadlines->lock);
    if (++deadlines->count >= deadlines->capacity)
        deadlines->heap = mesh_grow(deadlines->heap, &deadlines->capacity, sizeof *deadlines->heap);
    sift(deadlines, deadlines->count, (struct mesh_deadline){at, transfer});
    bool is_earliest = at < deadlines->wakes_at;
    if (is_earliest)
        deadlines->wakes_at = at;
    pthread_mutex_unlock(&deadlines->lock);
    if (is_earliest)
        mesh_context_wake_monitor(context);
}

void mesh_deadlines_remove(struct mesh_deadlines *deadlines, struct mesh_transfer *transfer)
{
    pthread_mutex_lock(&deadlines->lock);
    if (transfer->heap_index)
        take_out(deadlines, transfer);
    pthread_mutex_unlock(&deadlines->lock);
}

struct mesh_transfer *mesh_deadlines_take_due(struct mesh_deadlines *deadlines, uint64_t now,
                                              uint64_t *next)
{
    struct mesh_transfer *due = NULL;
    pthread_mutex_lock(&deadlines->lock);
    if (deadlines->count && deadlines->heap[1].at <= now) {
        /* The transfer is alive, since it leaves the heap before it is done. */
        due = deadlines->heap[1].transfer;
        atomic_fetch_add(&due->refs, 1);
        take_out(deadlines, due);
    } else {
        *next = deadlines->wakes_at = deadlines->count ? deadlines->heap[1].at : MESH_NEVER;
    }
    pthread_mutex_unlock(&deadlines->lock);
    return due;
}
