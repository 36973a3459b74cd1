/* A lane carries slices of transfers, in order, or serves the other end's.
 *
 * Nothing in a lane blocks. It is pumped by its progress thread or by a waiting caller, one at a
 * time. When no caller has borrowed it, it is either being pumped by that thread or armed. */
#pragma once

#include "link/transfer.h"
#include "plan/iter.h"
#include "progress/thread.h"

struct mesh_lane;
struct mesh_slice;

/* All run under the lane's lock. They report a broken lane with mesh_link_fail. */
struct mesh_lane_ops {
    /* Does a bounded amount of work. False if there was nothing to do. */
    bool (*progress)(struct mesh_lane *lane);
    /* Optional: starts queued work for a submitting thread. It must not consume what would have
     * made `fd` readable. */
    void (*post)(struct mesh_lane *lane);
    /* Optional: makes `fd` signal the next work. The lane is pumped once more before any sleep. */
    void (*arm)(struct mesh_lane *lane);
    /* Optional, for a lane that waits for the peer's threads: stops using the local memory and the
     * transfer of a slice in flight, which it still completes in its turn. */
    void (*abandon)(struct mesh_lane *lane, struct mesh_slice *slice);
    /* Optional: frees everything. Afterwards neither end moves a byte through this lane. */
    void (*close)(struct mesh_lane *lane);
};

struct mesh_slice {
    struct mesh_transfer *transfer; /* null once abandoned */
    enum mesh_op op;
    struct mesh_cursor start;
    uint32_t pieces, bytes;  /* a walk may yield fewer pieces */
    uint64_t transport_data; /* for the transport's own use */
};

struct mesh_lane {
    /* Set by the transport before the lane is added. */
    const struct mesh_lane_ops *ops;
    int fd;                /* what the progress thread sleeps on, or -1 */
    bool fd_writes;        /* also wake when it becomes writable */
    unsigned queues;       /* a bit for each queue that it serves; the lowest goes first */
    bool by_caller;        /* callers may drive it */
    bool caller_only;      /* and no progress thread does */
    bool lingers;          /* new work tends to follow closely, so poll for a moment when idle */
    bool needs_fences;     /* see fence.h */
    unsigned thread_index; /* which progress thread, modulo their number */
    uint32_t depth;        /* slices in flight: a power of two, or 0 for a lane that only serves */
    uint32_t window;       /* bytes in flight */
    uint32_t slice_bytes;

    struct mesh_link *link;
    bool is_striped;       /* other lanes share its bulk work */
    uint64_t fence_passed; /* guarded by the peer's lock */

    pthread_mutex_t lock;
    struct mesh_slice *slices;
    uint32_t oldest, in_flight, bytes_in_flight;
    uint32_t bytes_this_turn;
    atomic_bool must_abandon; /* a transfer has failed, and its slices may have to be abandoned */

    /* Written under the lock, for the monitor. */
    _Atomic uint64_t turns_moved;
    uint64_t turns_seen, stalled_since; /* the monitor's */

    pthread_mutex_t borrow_lock; /* guards changes of `borrowed`, with the epoll set */
    bool is_polled;

    struct mesh_pollable pollable;
};

/* For transports, under the lane's lock. */

/* Cuts the next slice, of at most `max_pieces`. Null if none waits or the window is full. */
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

/* For the core. */

void mesh_lane_init(struct mesh_lane *lane, struct mesh_link *link);
bool mesh_lane_start(struct mesh_lane *lane, struct mesh_error *error);
void mesh_lane_close(struct mesh_lane *lane);
void mesh_lane_free(struct mesh_lane *lane);

/* A caller's turn; it passes if another thread is at work. True if anything moved. */
bool mesh_lane_drive(struct mesh_lane *lane, bool may_borrow);
void mesh_lane_post(struct mesh_lane *lane);
/* The progress thread's turn. */
bool mesh_lane_progress(struct mesh_lane *lane, bool arm_first);

void mesh_lane_hand_back(struct mesh_lane *lane); /* if it is borrowed */
void mesh_lane_wake(struct mesh_lane *lane);      /* hands it back, and has it pumped in any case */

static inline bool mesh_lane_serves(const struct mesh_lane *lane, int queue)
{
    return lane->queues >> queue & 1;
}
