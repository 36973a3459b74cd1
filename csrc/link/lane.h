/* A lane is one ordered path of a link, such as a queue pair or a socket. It either carries
 * slices of our transfers, which complete in order, or serves the peer's requests.
 *
 * No lane waits for the peer. Work is done in turns, each a call of `progress` under the lane's
 * lock, by the lane's progress thread or by a waiting caller that has borrowed the lane
 * (engine/wait.h). A lane that is not borrowed is always either active on its progress thread or
 * armed. */
#pragma once

#include "link/transfer.h"
#include "plan/iter.h"
#include "progress/thread.h"

struct mesh_lane;
struct mesh_slice;

/* A transport implements these. All run under the lane's lock, and report a broken lane with
 * mesh_link_fail. */
struct mesh_lane_ops {
    /* Does a bounded amount of work. Returns false if there was nothing to do. */
    bool (*progress)(struct mesh_lane *lane);
    /* Optional: starts queued work on the submitting thread. It must not consume anything that
     * would have made `fd` readable. */
    void (*post)(struct mesh_lane *lane);
    /* Optional: makes `fd` signal the next work. `progress` runs once more before any sleep. */
    void (*arm)(struct mesh_lane *lane);
    /* Optional, for a lane that depends on the peer's threads: stops using the local memory and the
     * transfer of a slice in flight. The lane must still complete that slice, in order. */
    void (*abandon)(struct mesh_lane *lane, struct mesh_slice *slice);
    /* Optional: frees everything. Afterwards neither end moves a byte through this lane. */
    void (*close)(struct mesh_lane *lane);
};

/* The part of a transfer that a lane has taken. mesh_slice_iter yields its pieces. */
struct mesh_slice {
    struct mesh_transfer *transfer; /* null once the slice has been abandoned */
    enum mesh_op op;
    struct mesh_cursor start;
    uint32_t pieces, bytes;  /* An iterator may yield fewer pieces than this. */
    uint64_t transport_data; /* for the transport's own use */
};

struct mesh_lane {
    /* The transport sets these before it adds the lane to a link. */
    struct mesh_lane_ops ops;
    int fd;         /* the descriptor that the progress thread sleeps on, or -1 */
    bool fd_writes; /* The thread also wakes when `fd` becomes writable. */
    /* A bit for each of the peer's queues that it serves, lowest first. `route` may add to them. */
    atomic_uint queues;
    bool by_caller;    /* Submitting and waiting threads may drive it. */
    bool caller_only;  /* It has no progress thread. */
    bool lingers;      /* New work tends to follow closely, so an idle lane is polled a little. */
    bool batches;      /* Each post is a system call, which transfers in a burst should share. */
    bool needs_fences; /* See fence.h. */
    unsigned thread_index; /* its progress thread, modulo their number */
    uint32_t depth;        /* the most slices in flight: a power of two, or 0 if it only serves */
    uint32_t window;       /* the most bytes in flight */
    uint32_t slice_bytes;

    struct mesh_link *link;
    bool is_striped;       /* Other lanes share its bulk work. */
    uint64_t fence_passed; /* the latest fence that it has passed; guarded by the peer's lock */

    pthread_mutex_t lock;
    struct mesh_slice *slices;
    uint32_t oldest, in_flight, bytes_in_flight;
    uint32_t bytes_this_turn;
    uint32_t posts_skipped; /* since the last turn or post */
    /* What the callers that borrow a lane that `batches` have done. Any thread may change it. */
    _Atomic enum { MESH_ONE_AT_A_TIME, MESH_BURST_BEGUN, MESH_BURSTS_AWAITED } habit;
    atomic_bool must_abandon; /* A transfer has failed, so slices may have to be abandoned. */

    /* The monitor thread detects a stalled lane from `pollable.busy` and this count of the turns
     * that did work. Both are written under the lane's lock. */
    _Atomic uint64_t turns_moved;
    uint64_t turns_seen, stalled_since; /* Only the monitor thread may use these. */

    /* This guards `is_polled`, which says that `fd` is in the epoll set, and changes of
     * `pollable.borrowed`. */
    pthread_mutex_t borrow_lock;
    bool is_polled;

    struct mesh_pollable pollable;
};

/* Transports call these, under the lane's lock. */

/* Cuts the next slice, of at most `max_pieces`. Returns null if no transfer is waiting or the
 * window is full. */
struct mesh_slice *mesh_lane_take(struct mesh_lane *lane, uint32_t max_pieces);
/* Ends the oldest slice; `error` is null on success. */
void mesh_lane_complete(struct mesh_lane *lane, const struct mesh_error *error);

static inline struct mesh_iter mesh_slice_iter(const struct mesh_slice *slice)
{
    return mesh_iter_from(slice->start, slice->bytes);
}

static inline struct mesh_slice *mesh_lane_oldest(struct mesh_lane *lane)
{
    return lane->in_flight ? &lane->slices[lane->oldest & (lane->depth - 1)] : NULL;
}

/* Only link/ and engine/ call the rest. */

void mesh_lane_init(struct mesh_lane *lane, struct mesh_link *link);
bool mesh_lane_start(struct mesh_lane *lane, struct mesh_error *error);
void mesh_lane_close(struct mesh_lane *lane);
void mesh_lane_free(struct mesh_lane *lane);

/* Takes a turn on a waiting caller's thread, unless another thread is taking one. Returns whether
 * any work was done. */
bool mesh_lane_drive(struct mesh_lane *lane, bool may_borrow);
/* Starts a transfer that has just been queued, or leaves it to go with the rest of its burst. */
void mesh_lane_post(struct mesh_lane *lane);

/* Records that a caller waited as soon as it had submitted, and keeps the lane. */
static inline void mesh_lane_note_prompt_wait(struct mesh_lane *lane)
{
    if (atomic_load_explicit(&lane->habit, memory_order_relaxed) == MESH_BURST_BEGUN)
        atomic_store_explicit(&lane->habit, MESH_BURSTS_AWAITED, memory_order_relaxed);
}

/* Returns the lane to its progress thread, if a caller has borrowed it. */
void mesh_lane_hand_back(struct mesh_lane *lane);
/* The same, but the progress thread takes a turn even if the lane was not borrowed. */
void mesh_lane_wake(struct mesh_lane *lane);

static inline bool mesh_lane_serves(const struct mesh_lane *lane, int queue)
{
    return lane->queues >> queue & 1;
}
