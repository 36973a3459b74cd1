/* One batch of reads or writes, from submission until its local bytes are the caller's again.
 * An idle transfer has no peer and no plan: it waits for a letter, or for the agent to finish it.
 */
#pragma once

#include "base/list.h"
#include "link/am.h"
#include "plan/plan.h"

enum {
    MESH_TRANSFER_DONE = 1,
    MESH_TRANSFER_SLEPT_ON = 2, /* a thread needs a futex wake-up */
    MESH_TRANSFER_WATCHED = 4,  /* the agent needs an event */
};

#define MESH_NO_QUEUE (-1)

struct mesh_transfer {
    _Atomic uint32_t state;
    atomic_uint refs;
    struct mesh_peer *peer;
    struct mesh_context *context; /* an idle one's reference */
    uint64_t started_at;          /* set and read by callers only */

    /* Set before it starts. */
    uint64_t deadline;     /* or MESH_NEVER */
    bool is_delivery;      /* a write or a letter, which a shutdown waits for */
    bool claims;           /* see mesh_inbox_receive */
    const char *recipient; /* an alias that outlives it; if set, a failure counts as a loss */

    size_t heap_index; /* guarded by the lock of the deadlines */
    uint64_t serial;   /* among deliveries */
    bool is_loss;      /* a failure that its program has yet to acknowledge */

    /* Guarded by the peer's lock, or the inbox's, until done. */
    struct mesh_error *error; /* null while all is well */
    struct mesh_list node;    /* in a queue while it has uncut pieces, or parked */
    int queue;
    uint64_t timed_from;                 /* or 0 */
    const char *path;                    /* null until it is queued */
    struct mesh_cuda_event *cuda_events; /* what must be reached first; taken over by the start */
    unsigned users;     /* slices in flight, and a thread that is pinning its regions */
    struct mesh_am *am; /* to follow its bytes, or the one that it has received */
    char *buffer;       /* for a message that it awaits */
    uint64_t capacity;
    uint64_t copied;                          /* the serial of the letter that is in the buffer */
    struct mesh_backup *backup;               /* owned; of what that letter overwrote */
    struct mesh_receive_queue *receive_queue; /* where it waits, was served or has a claim */
    bool is_overdue; /* its deadline has passed, and the wait for the target's answers too */
    struct mesh_cursor uncut;
    struct mesh_plan plan;
};

/* Returns a transfer whose plan the caller must initialise and fill before starting it. The caller
 * may also give it a letter, and marks. */
struct mesh_transfer *mesh_transfer_new(void);
/* The same, in the memory of a transfer that owns nothing. */
struct mesh_transfer *mesh_transfer_init(struct mesh_transfer *transfer);
/* Returns one that is under way until `mesh_transfer_finish`. */
struct mesh_transfer *mesh_transfer_new_peerless(struct mesh_context *context);
void mesh_transfer_finish(struct mesh_transfer *transfer);
void mesh_transfer_unref(struct mesh_transfer *transfer);

/* False if it had finished or failed, or its letter has left. It is done only once no lane uses its
 * memory, and for a write, once the target is quiet. */
bool mesh_transfer_cancel(struct mesh_transfer *transfer);
/* The monitor's, for one whose time has come. */
void mesh_transfer_expire(struct mesh_transfer *transfer, uint64_t now);
void mesh_fail_timed_out(struct mesh_error *error, const struct mesh_peer *peer);
/* Whether a lane may still touch its local memory. */
bool mesh_transfer_uses_memory(struct mesh_transfer *transfer);

static inline bool mesh_transfer_is_done(struct mesh_transfer *transfer)
{
    return atomic_load_explicit(&transfer->state, memory_order_acquire) & MESH_TRANSFER_DONE;
}

/* These need the peer's lock, and may finish and free the transfer. */
void mesh_transfer_abort(struct mesh_transfer *transfer, const struct mesh_error *error);
void mesh_transfer_try_finish(struct mesh_transfer *transfer);
