/* One batch of reads or writes, from submission until its local bytes are the caller's again.
 * An idle transfer has no peer and no plan: it waits for a letter, or for the agent to finish it.
 */
#pragma once

#include "base/list.h"
#include "core/letter.h"
#include "core/plan.h"

enum {
    MR_TRANSFER_DONE = 1,
    MR_TRANSFER_SLEPT_ON = 2, /* a thread needs a futex wake-up */
    MR_TRANSFER_WATCHED = 4,  /* the agent needs an event */
};

#define MR_NO_QUEUE (-1)

struct mr_transfer {
    _Atomic uint32_t state;
    atomic_uint refs;
    struct mr_peer *peer;
    struct mr_engine *engine; /* an idle one's reference */
    uint64_t started_at;      /* set and read by callers only */

    /* Set before it starts. */
    uint64_t deadline;     /* or MR_NEVER */
    bool is_delivery;      /* a write or a letter, which a shutdown waits for */
    bool claims;           /* see mr_inbox_receive */
    const char *recipient; /* an alias that outlives it; if set, a failure counts as a loss */

    size_t heap_index; /* guarded by the lock of the deadlines */
    uint64_t serial;   /* among deliveries */
    bool is_loss;      /* a failure that its program has yet to acknowledge */

    /* Guarded by the peer's lock, or the inbox's, until done. */
    struct mr_error *error; /* null while all is well */
    struct mr_list node;    /* in a queue while it has uncut pieces, or parked */
    int queue;
    uint64_t timed_from;      /* or 0 */
    const char *path;         /* null until it is queued */
    struct mr_mark *marks;    /* what must be reached first; taken over by the start */
    unsigned holds;           /* slices in flight, and a thread that is pinning its regions */
    struct mr_letter *letter; /* to follow its bytes, or the one that it has received */
    char *buffer;             /* for a message that it awaits */
    uint64_t capacity;
    uint64_t copied;          /* the serial of the letter that is in the buffer */
    struct mr_backup *backup; /* owned; of what that letter overwrote */
    struct mr_tray *tray;     /* where it waits, was served or has a claim */
    bool is_overdue; /* its deadline has passed, and the wait for the target's answers too */
    struct mr_cursor uncut;
    struct mr_plan plan;
};

/* Lets a caller drop an interpreter lock, but only if the call turns out to be a long one. */
struct mr_caller {
    void (*will_block)(struct mr_caller *caller); /* may be called more than once */
};

/* Returns a transfer whose plan the caller must initialise and fill before starting it. The caller
 * may also give it a letter, and marks. */
struct mr_transfer *mr_transfer_new(void);
/* Returns one that is under way until `mr_transfer_finish`. */
struct mr_transfer *mr_transfer_new_idle(struct mr_engine *engine);
void mr_transfer_finish(struct mr_transfer *transfer);
void mr_transfer_unref(struct mr_transfer *transfer);

/* Never waits for the peer. On failure nothing has moved. */
bool mr_transfer_start(struct mr_transfer *transfer, struct mr_peer *peer, struct mr_caller *caller,
                       struct mr_error *error);

/* False if it had finished or failed, or its letter has left. It is done only once no lane uses its
 * memory, and for a write, once the target is quiet. */
bool mr_transfer_cancel(struct mr_transfer *transfer);
/* The monitor's, for one whose time has come. */
void mr_transfer_expire(struct mr_transfer *transfer, uint64_t now);
void mr_fail_timed_out(struct mr_error *error, const struct mr_peer *peer);
/* Whether a lane may still touch its local memory. */
bool mr_transfer_uses_memory(struct mr_transfer *transfer);

/* Drives the transfer's lanes, then sleeps. May return before the deadline. */
void mr_transfer_wait(struct mr_transfer *transfer, uint64_t patience, struct mr_caller *caller);

/* Says that the caller will not drive it, so that the progress threads do. */
void mr_transfer_leave_unattended(struct mr_transfer *transfer);

/* Asks for an MR_EVENT_DONE that carries the transfer's address. False if it is done already. */
bool mr_transfer_watch(struct mr_transfer *transfer);

static inline bool mr_transfer_is_done(struct mr_transfer *transfer)
{
    return atomic_load_explicit(&transfer->state, memory_order_acquire) & MR_TRANSFER_DONE;
}

/* These need the peer's lock, and may finish and free the transfer. */
void mr_transfer_abort(struct mr_transfer *transfer, const struct mr_error *error);
void mr_transfer_settle(struct mr_transfer *transfer);
