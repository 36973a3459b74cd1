/* The transfers that have a deadline, in a heap that the monitor empties as their times come. */
#pragma once

#include "base/system.h"

struct mesh_context;
struct mesh_transfer;

struct mesh_deadlines {
    pthread_mutex_t lock; /* a leaf */
    struct mesh_deadline {
        uint64_t at;
        struct mesh_transfer *transfer;
    } *heap; /* from index 1, so that a transfer's `heap_index` of 0 means none */
    size_t count, capacity;
    uint64_t wakes_at; /* when the monitor will look next */
};

/* Call these under the lock that guards the transfer, which must not be done. */
void mesh_deadlines_add(struct mesh_context *context, struct mesh_transfer *transfer, uint64_t at);
void mesh_deadlines_remove(struct mesh_deadlines *deadlines, struct mesh_transfer *transfer);

/* The monitor's. Expires those that are due, and returns the time of the next. */
struct mesh_transfer *mesh_deadlines_take_due(struct mesh_deadlines *deadlines, uint64_t now,
                                              uint64_t *next);
