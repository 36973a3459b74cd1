#include "core/deadlines.h"

#include <stdlib.h>

#include "core/engine.h"

/* These three need the lock. */

static void put(struct mr_deadlines *deadlines, size_t index, struct mr_deadline entry)
{
    deadlines->heap[index] = entry;
    entry.transfer->heap_index = index;
}

/* Moves the hole at `index` up or down to where `entry` belongs, and fills it. */
static void sift(struct mr_deadlines *deadlines, size_t index, struct mr_deadline entry)
{
    const struct mr_deadline *heap = deadlines->heap;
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

static void take_out(struct mr_deadlines *deadlines, struct mr_transfer *transfer)
{
    struct mr_deadline last = deadlines->heap[deadlines->count--];
    if (last.transfer != transfer)
        sift(deadlines, transfer->heap_index, last);
    transfer->heap_index = 0;
}

void mr_deadlines_add(struct mr_engine *engine, struct mr_transfer *transfer, uint64_t at)
{
    struct mr_deadlines *deadlines = &engine->deadlines;
    pthread_mutex_lock(&deadlines->lock);
    if (++deadlines->count >= deadlines->capacity)
        deadlines->heap = mr_grow(deadlines->heap, &deadlines->capacity, sizeof *deadlines->heap);
    sift(deadlines, deadlines->count, (struct mr_deadline){at, transfer});
    bool is_earliest = at < deadlines->wakes_at;
    if (is_earliest)
        deadlines->wakes_at = at;
    pthread_mutex_unlock(&deadlines->lock);
    if (is_earliest)
        mr_monitor_notify(&engine->monitor);
}

void mr_deadlines_remove(struct mr_deadlines *deadlines, struct mr_transfer *transfer)
{
    pthread_mutex_lock(&deadlines->lock);
    if (transfer->heap_index)
        take_out(deadlines, transfer);
    pthread_mutex_unlock(&deadlines->lock);
}

uint64_t mr_deadlines_expire(struct mr_deadlines *deadlines, uint64_t now)
{
    pthread_mutex_lock(&deadlines->lock);
    while (deadlines->count && deadlines->heap[1].at <= now) {
        /* It is alive, since a transfer leaves the heap before it is done. */
        struct mr_transfer *transfer = deadlines->heap[1].transfer;
        atomic_fetch_add(&transfer->refs, 1);
        take_out(deadlines, transfer);
        pthread_mutex_unlock(&deadlines->lock);
        if (transfer->peer)
            mr_transfer_expire(transfer, now);
        else
            mr_inbox_expire(transfer);
        mr_transfer_unref(transfer);
        pthread_mutex_lock(&deadlines->lock);
    }
    uint64_t next = deadlines->wakes_at = deadlines->count ? deadlines->heap[1].at : MR_NEVER;
    pthread_mutex_unlock(&deadlines->lock);
    return next;
}
