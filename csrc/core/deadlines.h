/* The transfers that have a deadline, in a heap that the monitor empties as their times come. */
#pragma once

#include "base/system.h"

struct mr_engine;
struct mr_transfer;

struct mr_deadlines {
    pthread_mutex_t lock; /* a leaf */
    struct mr_deadline {
        uint64_t at;
        struct mr_transfer *transfer;
    } *heap; /* from index 1, so that a transfer's `heap_index` of 0 means none */
    size_t count, capacity;
    uint64_t wakes_at; /* when the monitor will look next */
};

/* Call these under the lock that guards the transfer, which must not be done. */
void mr_deadlines_add(struct mr_engine *engine, struct mr_transfer *transfer, uint64_t at);
void mr_deadlines_remove(struct mr_deadlines *deadlines, struct mr_transfer *transfer);

/* The monitor's. Expires those that are due, and returns the time of the next. */
uint64_t mr_deadlines_expire(struct mr_deadlines *deadlines, uint64_t now);
