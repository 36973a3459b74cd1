/* A join is a transfer without a peer that ends once all its parts have ended. If they have all
 * succeeded, it first sends its notifications. No Python takes part, except to cancel a future.
 *
 * The context's `join_lock` guards every join. These functions take it, so their callers must hold
 * no lock. */
#pragma once

#include "link/context.h"
#include "link/transfer.h"

#define MESH_NO_PART SIZE_MAX

/* A transfer owns this through its `join`, and frees it. */
struct mesh_join {
    struct mesh_transfer *transfer;
    size_t part_count, notification_count;
    size_t pending;         /* the parts that have not ended, or later the notifications */
    size_t failed;          /* the part whose error the join has, or MESH_NO_PART */
    bool is_notifying;      /* Every part has succeeded. */
    bool is_only_cancelled; /* Its error is a cancellation, or its own timeout. */
    struct mesh_join_entry {
        struct mesh_part part;
        struct mesh_peer *recipient; /* a reference; only a notification has it */
    } entries[];                     /* the parts, and then the notifications */
};

/* Makes a new peerless transfer a join, with room for that many parts and notifications together.
 * Returns false if memory is out. Once it has succeeded, mesh_join_start must follow. */
bool mesh_join_init(struct mesh_transfer *transfer, size_t entries);
/* `part` is null if it had nothing to do, and must not be a receive. Add all the parts first. */
void mesh_join_add_part(struct mesh_transfer *transfer, struct mesh_transfer *part);
/* Takes over `notification`, a transfer that has an active message and has not been started. */
void mesh_join_add_notification(struct mesh_transfer *transfer, struct mesh_peer *recipient,
                                struct mesh_transfer *notification);
void mesh_join_start(struct mesh_transfer *transfer);

/* Returns false if the join has failed or ended, or if all its notifications have been sent. */
bool mesh_join_cancel(struct mesh_transfer *transfer);
/* The monitor thread calls this when the join's deadline has come. */
void mesh_join_expire(struct mesh_transfer *transfer);
/* Whether a part of the join may still be under way. */
bool mesh_join_has_parts_left(struct mesh_transfer *transfer);

/* Lets the joins act on the parts that have ended. The monitor thread calls this, and so must
 * whoever ends a part after that thread has stopped. */
void mesh_joins_advance(struct mesh_context *context);
