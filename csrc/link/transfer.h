/* A transfer is one batch of reads or writes, from its submission until its local bytes are the
 * caller's again. It may be followed by an active message, or consist of only that.
 *
 * The same structure serves for three things that have no peer and an empty plan: a receive, which
 * waits for an active message (engine/inbox.h), a join (engine/join.h), and a future, which the
 * agent's Python code completes. */
#pragma once

#include "base/list.h"
#include "link/am.h"
#include "plan/plan.h"

enum {
    MESH_TRANSFER_DONE = 1,
    MESH_TRANSFER_SLEPT_ON = 2, /* A thread needs a futex wake-up. */
    MESH_TRANSFER_WATCHED = 4,  /* The agent needs a MESH_EVENT_DONE. */
    MESH_TRANSFER_JOINED = 8,   /* It is a part of a join; see join_queue.h. */
};

#define MESH_NO_QUEUE (-1)

struct mesh_transfer {
    _Atomic uint32_t state;
    atomic_uint refs;
    struct mesh_peer *peer;
    struct mesh_context *context;    /* a reference; only a transfer without a peer has it */
    uint64_t started_at;             /* Only submitting and waiting threads use this. */
    uint64_t submitted_at, ended_at; /* The second is set just before it is done. */
    struct mesh_join *join;          /* owned; only a join has it */
    struct mesh_part *parts;         /* its places in joins; guarded by the join queue's lock */
    atomic_bool is_unwanted; /* It is a future, and a join has asked for it to be cancelled. */

    /* These are set before the transfer starts. */
    uint64_t deadline; /* MESH_NEVER if it has none */
    bool is_delivery;  /* A shutdown waits for it; see deliveries.h. */
    bool is_receive;
    bool claims; /* See mesh_inbox_receive. */
    /* If set, a failure counts as a loss to this alias, which outlives it. */
    const char *recipient;

    size_t heap_index; /* guarded by the lock of the deadlines */
    uint64_t serial;   /* its position among the deliveries */
    bool is_loss;      /* It has failed, and the program has not seen the error yet. */

    /* Until it is done, the peer's lock guards the rest, or for a receive the inbox's lock. */
    struct mesh_error *error; /* null unless it has failed */
    /* It is in a queue while it has uncut pieces, or else in a list of waiting transfers. */
    struct mesh_list node;
    atomic_int queue; /* A waiting thread also reads it without the lock. */
    struct mesh_lease_use
        *lease;           /* owned; null unless it still needs the owner's word on a lease */
    uint64_t remap_check; /* the serial number of its open question (remap_check.h), or 0 */
    const char *path;     /* the value of Transfer.path; null until it is queued */
    /* The events that must complete before it moves a byte. mesh_transfer_start takes them over. */
    struct mesh_cuda_event *cuda_events;
    unsigned users;     /* slices in flight, and a thread that is preparing its memory */
    struct mesh_am *am; /* the active message that follows its bytes, or that it has received */
    char *buffer;       /* where a receive puts a message */
    uint64_t capacity;
    uint64_t copied;            /* the serial number of the message that is in `buffer` */
    struct mesh_backup *backup; /* owned; the bytes that this message overwrote */
    struct mesh_receive_queue *receive_queue; /* where a receive waits, is matched or has a claim */
    bool is_overdue; /* Its deadline has passed, and so has the time for the target's answer. */
    struct mesh_cursor uncut;
    struct mesh_plan plan;
};

/* Returns a transfer whose plan the caller must initialise and fill before mesh_transfer_start. The
 * caller may also set its `am`, `lease` and `cuda_events`. `reused` is null, or a transfer that
 * owns nothing and whose memory is taken. */
struct mesh_transfer *mesh_transfer_new(struct mesh_transfer *reused);
/* Returns a receive, a join or a future, which is under way until mesh_transfer_finish. */
struct mesh_transfer *mesh_transfer_new_peerless(struct mesh_context *context);
void mesh_transfer_finish(struct mesh_transfer *transfer);
void mesh_transfer_unref(struct mesh_transfer *transfer);

/* Returns false if the transfer has finished or failed, or its active message has been sent. A
 * cancelled transfer is done only once no lane uses its memory, and for a write without a lease,
 * once no more of its bytes can land. */
bool mesh_transfer_cancel(struct mesh_transfer *transfer);
/* The monitor thread calls this when the transfer's deadline has come. */
void mesh_transfer_expire(struct mesh_transfer *transfer, uint64_t now);
void mesh_fail_timed_out(struct mesh_error *error, const struct mesh_peer *peer);
/* Whether a lane may still touch the local memory of a transfer that has been queued. */
bool mesh_transfer_uses_memory(struct mesh_transfer *transfer);

static inline bool mesh_transfer_is_done(struct mesh_transfer *transfer)
{
    return atomic_load_explicit(&transfer->state, memory_order_acquire) & MESH_TRANSFER_DONE;
}

/* These two need the peer's lock, and may finish and free the transfer. The first gives it an error
 * and dequeues it. The second finishes it unless it is still queued, in use, or waiting for an
 * answer or an ack. */
void mesh_transfer_abort(struct mesh_transfer *transfer, const struct mesh_error *error);
void mesh_transfer_try_finish(struct mesh_transfer *transfer);
