/* Tells joins (engine/join.h) that their parts have ended. A part ends under its peer's lock, and
 * its join must then take the locks of other peers, so the news waits here for the monitor thread.
 * Any thread may call these functions. */
#pragma once

#include "base/list.h"
#include "base/system.h"

struct mesh_context;
struct mesh_transfer;

/* One transfer's place in one join. */
struct mesh_part {
    struct mesh_join *join;
    struct mesh_transfer *transfer; /* a reference; null once the join has taken its outcome */
    struct mesh_part *next;         /* the same transfer's place in another join */
    struct mesh_list node;          /* in `ended` */
};

struct mesh_join_queue {
    pthread_mutex_t lock; /* a leaf lock, which also guards each transfer's `parts` */
    struct mesh_list ended;
};

void mesh_join_queue_init(struct mesh_join_queue *queue);
/* The caller must then set MESH_TRANSFER_JOINED, or call mesh_join_queue_post if that is too late.
 */
void mesh_join_queue_watch(struct mesh_join_queue *queue, struct mesh_part *part);
/* Queues every part that watches the transfer, which is done. */
void mesh_join_queue_post(struct mesh_context *context, struct mesh_transfer *transfer);
/* Returns the part that ended first, or null. */
struct mesh_part *mesh_join_queue_take(struct mesh_join_queue *queue);
