/* A queue of transfers from which lanes cut slices. The peer's lock guards it.
 *
 * Transfers of about the same size are served oldest first, so that equal transfers do not all end
 * late. The size classes take turns, so that no transfer waits for a far larger one to end. */
#pragma once

#include "base/list.h"
#include "base/system.h"

/* The first class is for up to MESH_LEAST_CLASS_BYTES, and each next one for four times as much. No
 * slice counts as less than that, since even a tiny one takes time. */
enum { MESH_SIZE_CLASSES = 12, MESH_LEAST_CLASS_BYTES = 1 << 14 };

struct mesh_queue {
    struct mesh_list classes[MESH_SIZE_CLASSES];
    unsigned occupied;   /* a bit for each class that holds transfers */
    unsigned turn;       /* the class that was served last */
    uint64_t turn_bytes; /* how much it has been served in this turn */
};

static inline void mesh_queue_init(struct mesh_queue *queue)
{
    for (int i = 0; i < MESH_SIZE_CLASSES; i++)
        mesh_list_init(&queue->classes[i]);
}

static inline unsigned mesh_size_class(uint64_t bytes)
{
    unsigned bits = 64 - (unsigned)__builtin_clzll((bytes - 1) | (MESH_LEAST_CLASS_BYTES - 1));
    return MESH_MIN((bits - 13) / 2, MESH_SIZE_CLASSES - 1);
}

static inline void mesh_queue_add(struct mesh_queue *queue, struct mesh_list *node, uint64_t bytes)
{
    mesh_list_append(&queue->classes[mesh_size_class(bytes)], node);
    queue->occupied |= 1u << mesh_size_class(bytes);
}

/* Call this after a transfer of that size may have left the queue. */
static inline void mesh_queue_note_removal(struct mesh_queue *queue, uint64_t bytes)
{
    if (mesh_list_is_empty(&queue->classes[mesh_size_class(bytes)]))
        queue->occupied &= ~(1u << mesh_size_class(bytes));
}

/* Returns the transfer to serve next. A class's turn lasts for `quantum` bytes, which the caller
 * adds to `turn_bytes`. The queue must not be empty. */
static inline struct mesh_list *mesh_queue_next(struct mesh_queue *queue, uint64_t quantum)
{
    if (queue->turn_bytes >= quantum || !(queue->occupied >> queue->turn & 1)) {
        unsigned later = queue->occupied & ~1u << queue->turn;
        queue->turn = (unsigned)__builtin_ctz(later ? later : queue->occupied);
        queue->turn_bytes = 0;
    }
    return queue->classes[queue->turn].next;
}
