#include "link/deadlines.h"

#include <stdlib.h>

#include "engine/engine.h"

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

void mesh_deadlines_add(struct mesh_engine *engine, struct mesh_transfer *transfer, uint64_t at)
{
    struct mesh_deadlines *deadlines = &engine->deadlines;
    pthread_mutex_lock(&deadlines->lock);
    if (++deadlines->count >= deadlines->capacity)
        deadlines->heap = mesh_grow(deadlines->heap, &deadlines->capacity, sizeof *deadlines->heap);
    sift(deadlines, deadlines->count, (struct mesh_deadline){at, transfer});
    bool is_earliest = at < deadlines->wakes_at;
    if (is_earliest)
        deadlines->wakes_at = at;
    pthread_mutex_unlock(&deadlines->lock);
    if (is_earliest)
        mesh_monitor_notify(&engine->monitor);
}

void mesh_deadlines_remove(struct mesh_deadlines *deadlines, struct mesh_transfer *transfer)
{
    pthread_mutex_lock(&deadlines->lock);
    if (transfer->heap_index)
        take_out(deadlines, transfer);
    pthread_mutex_unlock(&deadlines->lock);
}

uint64_t mesh_deadlines_expire(struct mesh_deadlines *deadlines, uint64_t now)
{
    pthread_mutex_lock(&deadlines->lock);
    while (deadlines->count && deadlines->heap[1].at <= now) {
        /* It is alive, since a transfer leaves the heap before it is done. */
        struct mesh_transfer *transfer = deadlines->heap[1].transfer;
        atomic_fetch_add(&transfer->refs, 1);
        take_out(deadlines, transfer);
        pthread_mutex_unlock(&deadlines->lock);
        if (transfer->peer)
            mesh_transfer_expire(transfer, now);
        else
            mesh_inbox_expire(transfer);
        mesh_transfer_unref(transfer);
        pthread_mutex_lock(&deadlines->lock);
    }
    uint64_t next = deadlines->wakes_at = deadlines->count ? deadlines->heap[1].at : MESH_NEVER;
    pthread_mutex_unlock(&deadlines->lock);
    return next;
}
