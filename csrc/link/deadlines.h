/* A min-heap of the transfers that have a deadline. The monitor thread expires them. */
#pragma once

#include "base/system.h"

struct mesh_context;
struct mesh_transfer;

struct mesh_deadlines {
    pthread_mutex_t lock; /* a leaf lock */
    struct mesh_deadline {
        uint64_t at;
        struct mesh_transfer *transfer;
    } *heap; /* It starts at index 1, so that a `heap_index` of 0 means not in the heap. */
    size_t count, capacity;
    uint64_t wakes_at; /* when the monitor thread will next look */
};

/* Call these under the lock that guards the transfer, which must not be done. */
void mesh_deadlines_add(struct mesh_context *context, struct mesh_transfer *transfer, uint64_t at);
void mesh_deadlines_remove(struct mesh_deadlines *deadlines, struct mesh_transfer *transfer);

/* Only the monitor thread may call this. It removes a transfer that is due, and returns a reference
 * to it. If none is due it returns null, and sets `*next` to the earliest deadline. */
struct mesh_transfer *mesh_deadlines_take_due(struct mesh_deadlines *deadlines, uint64_t now,
                                              uint64_t *next);
