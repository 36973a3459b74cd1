#include "core/lane.h"

#include <stdlib.h>

#include "core/engine.h"
#include "core/link.h"
#include "core/peer.h"

void mr_lane_init(struct mr_lane *lane, struct mr_link *link)
{
    struct mr_engine *engine = link->peer->engine;
    lane->link = link;
    /* The link's id spreads different peers' lanes over the threads. */
    if (!lane->caller_only)
        lane->loop = &engine->loops[(link->id + lane->thread) % engine->loop_count];
    lane->slices = mr_alloc_zeroed(lane->depth * sizeof *lane->slices);
    pthread_mutex_init(&lane->lock, NULL);
    pthread_mutex_init(&lane->lending, NULL);
    mr_list_init(&lane->mail_node);
    mr_list_init(&lane->active_node);
    mr_list_init(&lane->lent_node);
}

void mr_lane_free(struct mr_lane *lane)
{
    pthread_mutex_destroy(&lane->lock);
    pthread_mutex_destroy(&lane->lending);
    free(lane->slices);
    free(lane);
}

/* Needs the peer's lock. A target that froze in mid-copy finishes that copy when it resumes, which
 * must not undo a later write. */
static struct mr_transfer *next_transfer(struct mr_lane *lane)
{
    struct mr_peer *peer = lane->link->peer;
    for (;;) {
        unsigned waiting =
            atomic_load_explicit(&peer->waiting, memory_order_relaxed) & lane->queues;
        if (!waiting || peer->link != lane->link)
            return NULL;
        struct mr_list *first = peer->queues[__builtin_ctz(waiting)].next;
        struct mr_transfer *transfer = MR_OWNER(first, struct mr_transfer, node);
        if (transfer->deadline == MR_NEVER || mr_now() < transfer->deadline)
            return lane->link->abandoned_writes && transfer->plan.op == MR_WRITE ? NULL : transfer;
        /* After a freeze, a lane may run before the monitor does. */
        struct mr_error error;
        mr_fail_timed_out(&error, peer);
        mr_transfer_abort(transfer, &error);
    }
}

struct mr_slice *mr_lane_take(struct mr_lane *lane, uint32_t max_pieces)
{
    struct mr_peer *peer = lane->link->peer;
    if (!(atomic_load_explicit(&peer->waiting, memory_order_acquire) & lane->queues) ||
        lane->in_flight == lane->depth || lane->bytes_in_flight >= lane->window)
        return NULL;
    if (lane->is_striped && lane->bytes_this_turn >= lane->slice_bytes)
        return NULL; /* leave some for the other lanes */

    struct mr_slice *slice = NULL;
    pthread_mutex_lock(&peer->lock);
    struct mr_transfer *transfer = next_transfer(lane);
    if (transfer) {
        slice = &lane->slices[(lane->oldest + lane->in_flight++) & (lane->depth - 1)];
        *slice = (struct mr_slice){transfer,   transfer->plan.op, transfer->uncut,
                                   max_pieces, lane->slice_bytes, 0};
        mr_plan_cut(&transfer->plan, &transfer->uncut, &slice->pieces, &slice->bytes);
        transfer->holds++;
        lane->link->slices_in_flight++;
        if (mr_plan_is_end(&transfer->plan, transfer->uncut))
            mr_peer_dequeue(peer, transfer);
        lane->bytes_in_flight += slice->bytes;
        lane->bytes_this_turn += slice->bytes;
        atomic_store_explicit(&lane->busy, true, memory_order_relaxed);
    }
    pthread_mutex_unlock(&peer->lock);
    return slice;
}

void mr_lane_complete(struct mr_lane *lane, const struct mr_error *error)
{
    struct mr_peer *peer = lane->link->peer;
    struct mr_slice *slice = mr_lane_oldest(lane);
    lane->oldest++;
    lane->bytes_in_flight -= slice->bytes;
    atomic_store_explicit(&lane->busy, --lane->in_flight != 0, memory_order_relaxed);

    pthread_mutex_lock(&peer->lock);
    lane->link->slices_in_flight--;
    if (slice->transfer) {
        slice->transfer->holds--;
        if (error)
            mr_transfer_abort(slice->transfer, error);
        else
            mr_transfer_settle(slice->transfer);
    } else if (slice->op == MR_WRITE && !--lane->link->abandoned_writes) {
        mr_link_notify_lanes(lane->link);
    }
    pthread_mutex_unlock(&peer->lock);
}

/* Lets failed transfers end without waiting for the peer. A write waits until its deadline has
 * passed, since only then will the target drop what is left of it. */
static void abandon_slices(struct mr_lane *lane)
{
    struct mr_peer *peer = lane->link->peer;
    for (uint32_t i = 0; i < lane->in_flight; i++) {
        struct mr_slice *slice = &lane->slices[(lane->oldest + i) & (lane->depth - 1)];
        struct mr_transfer *transfer = slice->transfer;
        pthread_mutex_lock(&peer->lock);
        bool is_due = transfer && transfer->error && (slice->op == MR_READ || transfer->is_overdue);
        pthread_mutex_unlock(&peer->lock);
        if (!is_due)
            continue;
        lane->ops->abandon(lane, slice);
        slice->transfer = NULL;
        pthread_mutex_lock(&peer->lock);
        lane->link->abandoned_writes += slice->op == MR_WRITE;
        transfer->holds--;
        mr_transfer_settle(transfer);
        pthread_mutex_unlock(&peer->lock);
    }
}

static bool begin_turn(struct mr_lane *lane)
{
    lane->bytes_this_turn = 0;
    return !atomic_load_explicit(&lane->link->failed, memory_order_acquire);
}

static bool take_turn(struct mr_lane *lane, bool arm_first)
{
    if (!begin_turn(lane))
        return false;
    if (atomic_load_explicit(&lane->must_review, memory_order_relaxed) &&
        atomic_exchange(&lane->must_review, false))
        abandon_slices(lane);
    if (arm_first)
        lane->ops->arm(lane);
    bool moved = lane->ops->pump(lane);
    if (moved)
        mr_count(&lane->turns_moved, 1);
    return moved;
}

bool mr_lane_pump(struct mr_lane *lane, bool arm_first)
{
    pthread_mutex_lock(&lane->lock);
    bool moved = take_turn(lane, arm_first);
    pthread_mutex_unlock(&lane->lock);
    return moved;
}

void mr_lane_post(struct mr_lane *lane)
{
    if (pthread_mutex_trylock(&lane->lock))
        return;
    if (begin_turn(lane))
        lane->ops->post(lane);
    pthread_mutex_unlock(&lane->lock);
}

/* Both need `lending`. */
static bool start_polling(struct mr_lane *lane, struct mr_error *error)
{
    if (lane->fd < 0 || lane->is_polled || atomic_load(&lane->link->failed))
        return true;
    lane->is_polled = mr_poller_add(lane->loop->poller, lane->fd, lane->fd_writes, lane, error);
    return lane->is_polled;
}

static void stop_polling(struct mr_lane *lane)
{
    if (lane->is_polled)
        mr_poller_remove(lane->loop->poller, lane->fd);
    lane->is_polled = false;
}

bool mr_lane_drive(struct mr_lane *lane, bool may_borrow)
{
    if (lane->fd >= 0) {
        if (!may_borrow)
            return false;
        if (!atomic_load(&lane->borrowed)) {
            pthread_mutex_lock(&lane->lending);
            stop_polling(lane);
            atomic_store(&lane->borrowed, true);
            pthread_mutex_unlock(&lane->lending);
            mr_loop_notify(lane); /* so that it starts to look for neglect */
        }
        atomic_store_explicit(&lane->touched, true, memory_order_relaxed);
    }
    if (pthread_mutex_trylock(&lane->lock))
        return false;
    bool moved = take_turn(lane, false);
    pthread_mutex_unlock(&lane->lock);
    /* If it was handed back meanwhile, this turn may have eaten the progress thread's wake-up. */
    if (moved && lane->fd >= 0 && !atomic_load(&lane->borrowed))
        mr_loop_notify(lane);
    return moved;
}

void mr_lane_wake(struct mr_lane *lane)
{
    if (!lane->loop)
        return;
    struct mr_error error;
    pthread_mutex_lock(&lane->lending);
    atomic_store(&lane->borrowed, false);
    bool polled = start_polling(lane, &error);
    pthread_mutex_unlock(&lane->lending);
    if (polled)
        mr_loop_notify(lane);
    else
        mr_link_fail(lane->link, "%s", error.message);
}

void mr_lane_hand_back(struct mr_lane *lane)
{
    if (atomic_load(&lane->borrowed))
        mr_lane_wake(lane);
}

bool mr_lane_start(struct mr_lane *lane, struct mr_error *error)
{
    if (!lane->loop)
        return true;
    if (!mr_loop_start(lane->loop, error))
        return false;
    if (lane->fd >= 0)
        mr_lane_wake(lane);
    return true;
}

void mr_lane_close(struct mr_lane *lane)
{
    pthread_mutex_lock(&lane->lending);
    stop_polling(lane);
    pthread_mutex_unlock(&lane->lending);

    pthread_mutex_lock(&lane->lock);
    if (lane->ops->close)
        lane->ops->close(lane);
    while (lane->in_flight)
        mr_lane_complete(lane, &lane->link->error);
    pthread_mutex_unlock(&lane->lock);
    if (lane->loop)
        mr_loop_retire(lane);
}
