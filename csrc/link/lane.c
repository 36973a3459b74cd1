#include "link/lane.h"

#include <stdlib.h>

#include "link/context.h"
#include "link/lease_use.h"
#include "link/link.h"
#include "link/peer.h"

/* A full batch is posted at once, so that the target works while the caller submits more. */
enum { BATCH_TRANSFERS = 16 };

/* Needs the peer's lock. No write starts while an abandoned one is in flight. A target that froze
 * in the middle of a copy finishes it when it resumes, and that must not undo a later write. */
static struct mesh_transfer *next_transfer(struct mesh_lane *lane)
{
    struct mesh_peer *peer = lane->link->peer;
    for (;;) {
        unsigned waiting =
            atomic_load_explicit(&peer->waiting, memory_order_relaxed) & lane->queues;
        if (!waiting || peer->link != lane->link)
            return NULL;
        struct mesh_list *first =
            mesh_queue_next(&peer->queues[__builtin_ctz(waiting)], lane->slice_bytes);
        struct mesh_transfer *transfer = MESH_OWNER(first, struct mesh_transfer, node);
        if (transfer->deadline == MESH_NEVER || mesh_now() < transfer->deadline)
            return lane->link->abandoned_writes && transfer->plan.op == MESH_WRITE ? NULL
                                                                                   : transfer;
        /* After this process was frozen, a lane may run before the monitor thread does. */
        struct mesh_error error;
        mesh_fail_timed_out(&error, peer);
        mesh_transfer_abort(transfer, &error);
    }
}

struct mesh_slice *mesh_lane_take(struct mesh_lane *lane, uint32_t max_pieces)
{
    struct mesh_peer *peer = lane->link->peer;
    if (!(atomic_load_explicit(&peer->waiting, memory_order_acquire) & lane->queues) ||
        lane->in_flight == lane->depth || lane->bytes_in_flight >= lane->window)
        return NULL;
    if (lane->is_striped && lane->bytes_this_turn >= lane->slice_bytes)
        return NULL; /* Leave some work for the other lanes. */

    struct mesh_slice *slice = NULL;
    pthread_mutex_lock(&peer->lock);
    struct mesh_transfer *transfer = next_transfer(lane);
    if (transfer) {
        slice = &lane->slices[(lane->oldest + lane->in_flight++) & (lane->depth - 1)];
        *slice = (struct mesh_slice){transfer,   transfer->plan.op, transfer->uncut,
                                     max_pieces, lane->slice_bytes, 0};
        mesh_plan_cut(&transfer->plan, &transfer->uncut, &slice->pieces, &slice->bytes);
        peer->queues[transfer->queue].turn_bytes += MESH_MAX(slice->bytes, MESH_LEAST_CLASS_BYTES);
        transfer->users++;
        lane->link->slices_in_flight++;
        if (mesh_plan_is_end(&transfer->plan, transfer->uncut))
            mesh_peer_dequeue(peer, transfer);
        lane->bytes_in_flight += slice->bytes;
        lane->bytes_this_turn += slice->bytes;
        atomic_store_explicit(&lane->pollable.busy, true, memory_order_relaxed);
    }
    pthread_mutex_unlock(&peer->lock);
    return slice;
}

void mesh_lane_complete(struct mesh_lane *lane, const struct mesh_error *error)
{
    struct mesh_peer *peer = lane->link->peer;
    struct mesh_slice *slice = mesh_lane_oldest(lane);
    lane->oldest++;
    lane->bytes_in_flight -= slice->bytes;
    atomic_store_explicit(&lane->pollable.busy, --lane->in_flight != 0, memory_order_relaxed);

    pthread_mutex_lock(&peer->lock);
    lane->link->slices_in_flight--;
    if (slice->transfer) {
        slice->transfer->users--;
        if (error)
            mesh_transfer_abort(slice->transfer, error);
        else
            mesh_transfer_try_finish(slice->transfer);
    } else if (slice->op == MESH_WRITE && !--lane->link->abandoned_writes) {
        mesh_lease_use_end_abandoned(lane->link);
        mesh_link_notify_lanes(lane->link);
    }
    pthread_mutex_unlock(&peer->lock);
}

/* Lets failed transfers end without waiting for the peer. A write waits until its deadline has
 * passed, since only then will the target drop what is left of it. A leased write need not wait,
 * because its lease keeps the owner from reusing the memory until the slices have ended. */
static void abandon_slices(struct mesh_lane *lane)
{
    struct mesh_peer *peer = lane->link->peer;
    for (uint32_t i = 0; i < lane->in_flight; i++) {
        struct mesh_slice *slice = &lane->slices[(lane->oldest + i) & (lane->depth - 1)];
        struct mesh_transfer *transfer = slice->transfer;
        pthread_mutex_lock(&peer->lock);
        bool is_due = transfer && transfer->error &&
                      (slice->op == MESH_READ || transfer->is_overdue || transfer->lease);
        pthread_mutex_unlock(&peer->lock);
        if (!is_due)
            continue;
        lane->ops.abandon(lane, slice);
        slice->transfer = NULL;
        pthread_mutex_lock(&peer->lock);
        lane->link->abandoned_writes += slice->op == MESH_WRITE;
        transfer->users--;
        mesh_transfer_try_finish(transfer);
        pthread_mutex_unlock(&peer->lock);
    }
}

static bool begin_turn(struct mesh_lane *lane)
{
    lane->bytes_this_turn = lane->posts_skipped = 0;
    return !atomic_load_explicit(&lane->link->failed, memory_order_acquire);
}

static bool take_turn(struct mesh_lane *lane, bool arm_first)
{
    if (!begin_turn(lane))
        return false;
    if (atomic_load_explicit(&lane->must_abandon, memory_order_relaxed) &&
        atomic_exchange(&lane->must_abandon, false))
        abandon_slices(lane);
    if (arm_first)
        lane->ops.arm(lane);
    bool moved = lane->ops.progress(lane);
    if (moved)
        mesh_count(&lane->turns_moved, 1);
    return moved;
}

/* A transfer that follows an unanswered one is left in its queue if another turn will come soon. A
 * progress thread is woken for that. A caller that has the lane is trusted to wait only if it did
 * so after its last burst, since otherwise the transfer stays until the lane is reclaimed. */
static bool joins_batch(struct mesh_lane *lane)
{
    if (!lane->batches || !lane->in_flight)
        return false;
    bool is_awaited =
        atomic_load_explicit(&lane->habit, memory_order_relaxed) == MESH_BURSTS_AWAITED;
    if (!is_awaited)
        atomic_store_explicit(&lane->habit, MESH_BURST_BEGUN, memory_order_relaxed);
    atomic_store_explicit(&lane->pollable.holds_work, true, memory_order_relaxed);
    return (is_awaited || !atomic_load(&lane->pollable.borrowed)) &&
           ++lane->posts_skipped < BATCH_TRANSFERS;
}

void mesh_lane_post(struct mesh_lane *lane)
{
    if (pthread_mutex_trylock(&lane->lock))
        return;
    if (!joins_batch(lane) && begin_turn(lane))
        lane->ops.post(lane);
    pthread_mutex_unlock(&lane->lock);
}

/* These two need `borrow_lock`. */
static bool start_polling(struct mesh_lane *lane, struct mesh_error *error)
{
    if (lane->fd < 0 || lane->is_polled || atomic_load(&lane->link->failed))
        return true;
    lane->is_polled = mesh_poller_add(lane->pollable.thread->poller, lane->fd, lane->fd_writes,
                                      &lane->pollable, error);
    return lane->is_polled;
}

static void stop_polling(struct mesh_lane *lane)
{
    if (lane->is_polled)
        mesh_poller_remove(lane->pollable.thread->poller, lane->fd);
    lane->is_polled = false;
}

bool mesh_lane_drive(struct mesh_lane *lane, bool may_borrow)
{
    if (lane->fd >= 0) {
        if (!may_borrow)
            return false;
        if (!atomic_load(&lane->pollable.borrowed)) {
            pthread_mutex_lock(&lane->borrow_lock);
            stop_polling(lane);
            atomic_store(&lane->pollable.borrowed, true);
            pthread_mutex_unlock(&lane->borrow_lock);
            /* The progress thread must learn of this, so that it can reclaim the lane later. */
            mesh_progress_notify(&lane->pollable);
        }
        atomic_store_explicit(&lane->pollable.touched, true, memory_order_relaxed);
    }
    if (pthread_mutex_trylock(&lane->lock))
        return false;
    bool moved = take_turn(lane, false);
    pthread_mutex_unlock(&lane->lock);
    /* If the lane was handed back meanwhile, this turn may have consumed the event that would have
     * woken the progress thread. */
    if (moved && lane->fd >= 0 && !atomic_load(&lane->pollable.borrowed))
        mesh_progress_notify(&lane->pollable);
    return moved;
}

void mesh_lane_wake(struct mesh_lane *lane)
{
    if (!lane->pollable.thread)
        return;
    struct mesh_error error;
    pthread_mutex_lock(&lane->borrow_lock);
    atomic_store(&lane->pollable.borrowed, false);
    atomic_store_explicit(&lane->habit, MESH_ONE_AT_A_TIME, memory_order_relaxed);
    bool polled = start_polling(lane, &error);
    pthread_mutex_unlock(&lane->borrow_lock);
    if (polled)
        mesh_progress_notify(&lane->pollable);
    else
        mesh_link_fail(lane->link, "%s", error.message);
}

void mesh_lane_hand_back(struct mesh_lane *lane)
{
    if (atomic_load(&lane->pollable.borrowed))
        mesh_lane_wake(lane);
}

static struct mesh_lane *lane_of(struct mesh_pollable *pollable)
{
    return MESH_OWNER(pollable, struct mesh_lane, pollable);
}

static bool progress(struct mesh_pollable *pollable, bool arm_first)
{
    struct mesh_lane *lane = lane_of(pollable);
    pthread_mutex_lock(&lane->lock);
    bool moved = take_turn(lane, arm_first);
    pthread_mutex_unlock(&lane->lock);
    return moved;
}

static void reclaim(struct mesh_pollable *pollable)
{
    mesh_lane_hand_back(lane_of(pollable));
}

static void retain(struct mesh_pollable *pollable)
{
    mesh_link_ref(lane_of(pollable)->link);
}

static void release(struct mesh_pollable *pollable)
{
    mesh_link_unref(lane_of(pollable)->link);
}

void mesh_lane_init(struct mesh_lane *lane, struct mesh_link *link)
{
    static const struct mesh_pollable_ops ops = {progress, reclaim, retain, release};
    struct mesh_context *context = link->peer->context;
    lane->link = link;
    /* The link's id spreads different peers' lanes over the threads. */
    if (!lane->caller_only)
        lane->pollable.thread =
            &context->threads[(link->id + lane->thread_index) % context->thread_count];
    lane->slices = mesh_alloc_zeroed(lane->depth * sizeof *lane->slices);
    pthread_mutex_init(&lane->lock, NULL);
    pthread_mutex_init(&lane->borrow_lock, NULL);
    mesh_pollable_init(&lane->pollable);
    lane->pollable.ops = &ops;
    lane->pollable.needs_arming = lane->ops.arm != NULL;
    lane->pollable.lingers = lane->lingers;
    lane->pollable.is_express = lane->queues == 1u << MESH_QUEUE_EXPRESS;
}

void mesh_lane_free(struct mesh_lane *lane)
{
    pthread_mutex_destroy(&lane->lock);
    pthread_mutex_destroy(&lane->borrow_lock);
    free(lane->slices);
    free(lane);
}

bool mesh_lane_start(struct mesh_lane *lane, struct mesh_error *error)
{
    if (!lane->pollable.thread)
        return true;
    if (!mesh_progress_start(lane->pollable.thread, error))
        return false;
    if (lane->fd >= 0)
        mesh_lane_wake(lane);
    return true;
}

void mesh_lane_close(struct mesh_lane *lane)
{
    pthread_mutex_lock(&lane->borrow_lock);
    stop_polling(lane);
    pthread_mutex_unlock(&lane->borrow_lock);

    pthread_mutex_lock(&lane->lock);
    if (lane->ops.close)
        lane->ops.close(lane);
    while (lane->in_flight)
        mesh_lane_complete(lane, &lane->link->error);
    pthread_mutex_unlock(&lane->lock);
    mesh_progress_retire(&lane->pollable);
}
