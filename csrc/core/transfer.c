#include "core/transfer.h"

#include <stdlib.h>

#include "core/deferred.h"
#include "core/engine.h"
#include "core/link.h"
#include "core/outbox.h"
#include "core/peer.h"

/* Past a deadline a healthy target gets this long to answer, so that the outcome is certain. */
#define ANSWER_TIME (50 * MR_MILLISECOND)

struct mr_transfer *mr_transfer_new(void)
{
    struct mr_transfer *transfer = malloc(sizeof *transfer);
    if (!transfer)
        return NULL;
    atomic_init(&transfer->state, 0);
    atomic_init(&transfer->refs, 1);
    transfer->peer = NULL;
    transfer->engine = NULL;
    transfer->letter = NULL;
    transfer->marks = NULL;
    transfer->path = NULL;
    transfer->started_at = 0;
    transfer->error = NULL;
    mr_list_init(&transfer->node);
    transfer->queue = MR_NO_QUEUE;
    transfer->holds = 0;
    transfer->deadline = MR_NEVER;
    transfer->is_delivery = transfer->claims = transfer->is_overdue = false;
    transfer->recipient = NULL;
    transfer->heap_index = 0;
    transfer->is_loss = false;
    return transfer;
}

struct mr_transfer *mr_transfer_new_idle(struct mr_engine *engine)
{
    struct mr_transfer *transfer = mr_transfer_new();
    if (transfer) {
        atomic_init(&transfer->refs, 2); /* one until it is done */
        transfer->engine = mr_engine_ref(engine);
        transfer->tray = NULL;
        transfer->copied = 0;
        transfer->backup = NULL;
        mr_plan_init(&transfer->plan, MR_READ, 0, 0, NULL);
    }
    return transfer;
}

void mr_transfer_unref(struct mr_transfer *transfer)
{
    if (atomic_load_explicit(&transfer->refs, memory_order_acquire) != 1 &&
        atomic_fetch_sub(&transfer->refs, 1) != 1)
        return;
    mr_plan_free(&transfer->plan);
    if (transfer->peer)
        mr_peer_unref(transfer->peer);
    if (transfer->letter)
        mr_letter_free(transfer->letter);
    if (transfer->marks)
        mr_mark_free(transfer->marks);
    if (transfer->engine) {
        free(transfer->backup);
        mr_engine_unref(transfer->engine);
    }
    free(transfer->error);
    free(transfer);
}

void mr_transfer_settle(struct mr_transfer *transfer)
{
    if (transfer->holds || mr_list_is_linked(&transfer->node))
        return;
    struct mr_plan *plan = &transfer->plan;
    for (size_t i = 0; i < plan->pair_count; i++) {
        mr_region_leave(plan->pairs[i].local);
        mr_remote_leave(plan->pairs[i].remote);
    }
    mr_plan_free(plan);
    transfer->queue = MR_NO_QUEUE;
    if (!transfer->letter || !mr_outbox_keeps(transfer))
        mr_transfer_finish(transfer);
}

void mr_transfer_finish(struct mr_transfer *transfer)
{
    struct mr_peer *peer = transfer->peer;
    struct mr_engine *engine = peer ? peer->engine : transfer->engine;
    if (peer && transfer->error)
        peer->tally.counts.errors[transfer->error->status]++;
    else if (peer && transfer->plan.bytes)
        mr_tally_success(&peer->tally, transfer->plan.op, transfer->plan.bytes,
                         transfer->timed_from);
    if (transfer->deadline != MR_NEVER)
        mr_deadlines_remove(&engine->deadlines, transfer);
    if (transfer->is_delivery)
        mr_deliveries_end(&engine->deliveries, transfer);
    uint32_t before = atomic_fetch_or(&transfer->state, MR_TRANSFER_DONE);
    if (before && peer)
        atomic_fetch_sub(&peer->unattended, 1);
    if (before & MR_TRANSFER_SLEPT_ON)
        mr_futex_wake(&transfer->state);
    if (before & MR_TRANSFER_WATCHED)
        mr_events_post(&engine->events, MR_EVENT_DONE, (uintptr_t)transfer, 0, NULL, 0);
    /* Whoever holds the peer's lock also holds the peer, so this is not its last reference. */
    mr_transfer_unref(transfer);
}

void mr_transfer_abort(struct mr_transfer *transfer, const struct mr_error *error)
{
    struct mr_link *link = transfer->peer->link;
    if (!transfer->error)
        transfer->error = mr_alloc_copy(error, sizeof *error);
    else if (transfer->plan.op == MR_WRITE && error->status == MR_PEER_UNAVAILABLE &&
             transfer->error->status != MR_TIMED_OUT)
        *transfer->error = *error; /* any other error would promise that the target is quiet */
    for (unsigned i = 0; transfer->holds && link && i < link->lane_count; i++) {
        struct mr_lane *lane = link->lanes[i];
        if (lane->ops->abandon && !atomic_exchange(&lane->must_review, true) && lane->loop)
            mr_loop_notify(lane);
    }
    mr_peer_dequeue(transfer->peer, transfer);
    mr_transfer_settle(transfer);
}

/* The peer's lock stands in for entering the regions: none is retired until a purge has had it. */
static bool move_at_once(struct mr_transfer *transfer, struct mr_peer *peer)
{
    struct mr_link *link = peer->link;
    const struct mr_plan *plan = &transfer->plan;
    if (!link || !link->transport->move_at_once || link->is_draining || link->slices_in_flight ||
        transfer->letter || transfer->marks || plan->involves_gpu || !plan->bytes ||
        !link->transport->move_at_once(link, plan))
        return false;
    mr_tally_success(&peer->tally, plan->op, plan->bytes, transfer->timed_from);
    transfer->path = "host";
    atomic_store_explicit(&transfer->state, MR_TRANSFER_DONE, memory_order_relaxed);
    return true;
}

bool mr_transfer_start(struct mr_transfer *transfer, struct mr_peer *peer, struct mr_caller *caller,
                       struct mr_error *error)
{
    struct mr_plan *plan = &transfer->plan;
    pthread_mutex_lock(&peer->lock);
    if (!mr_peer_check(peer, plan, error)) {
        pthread_mutex_unlock(&peer->lock);
        return false;
    }
    transfer->timed_from = mr_tally_begin(&peer->tally, plan->bytes);
    if (move_at_once(transfer, peer)) {
        pthread_mutex_unlock(&peer->lock);
        if (plan->grids)
            mr_plan_free(plan); /* which leaves the regions that it has entered */
        return true;
    }
    transfer->peer = mr_peer_ref(peer);
    transfer->uncut = (struct mr_cursor){plan->pieces, 0};
    for (size_t i = 0; i < plan->pair_count; i++) {
        mr_region_enter(plan->pairs[i].local);
        plan->pairs[i].remote->users++;
    }
    atomic_store_explicit(&transfer->refs, 2, memory_order_relaxed); /* one until it is done */
    if (transfer->is_delivery)
        mr_deliveries_begin(&peer->engine->deliveries, transfer);
    if (transfer->deadline != MR_NEVER)
        mr_deadlines_add(peer->engine, transfer, transfer->deadline);
    if (transfer->letter) {
        transfer->letter->transfer = transfer;
        mr_list_append(&peer->outbox[transfer->letter->envelope.kind], &transfer->letter->node);
    }
    if (transfer->marks) {
        struct mr_mark *marks = transfer->marks;
        transfer->marks = NULL;
        mr_list_append(&peer->deferred, &transfer->node);
        pthread_mutex_unlock(&peer->lock);
        mr_deferred_add(transfer, marks);
        return true;
    }
    bool is_large = plan->bytes > MR_INLINE_BYTES;
    bool needs_pins = !mr_peer_place(peer, transfer);
    int queue = transfer->queue;
    struct mr_link *link = queue == MR_NO_QUEUE ? NULL : mr_link_ref(peer->link);
    pthread_mutex_unlock(&peer->lock);

    if (is_large || needs_pins)
        caller->will_block(caller);
    if (needs_pins)
        mr_peer_resume(peer);
    if (link) {
        mr_link_push(link, queue);
        mr_link_unref(link);
    }
    if (!mr_transfer_is_done(transfer))
        transfer->started_at = mr_now();
    return true;
}

static bool has_letter_left(const struct mr_transfer *transfer)
{
    return transfer->letter && transfer->letter->stage == MR_LETTER_SENT;
}

bool mr_transfer_cancel(struct mr_transfer *transfer)
{
    if (mr_transfer_is_done(transfer))
        return false;
    struct mr_peer *peer = transfer->peer;
    struct mr_error error;
    mr_fail(&error, MR_CANCELLED,
            "the transfer with peer '%s' was cancelled; part of its bytes may have moved",
            peer->alias);
    pthread_mutex_lock(&peer->lock);
    bool in_time = !mr_transfer_is_done(transfer) && !transfer->error && !has_letter_left(transfer);
    if (in_time) {
        transfer->recipient = NULL;
        mr_transfer_abort(transfer, &error);
    }
    pthread_mutex_unlock(&peer->lock);
    return in_time;
}

void mr_fail_timed_out(struct mr_error *error, const struct mr_peer *peer)
{
    mr_fail(error, MR_TIMED_OUT,
            "the transfer with peer '%s' was cancelled at its timeout; part of its bytes may have "
            "moved",
            peer->alias);
}

void mr_transfer_expire(struct mr_transfer *transfer, uint64_t now)
{
    struct mr_peer *peer = transfer->peer;
    struct mr_error error;
    mr_fail_timed_out(&error, peer);
    pthread_mutex_lock(&peer->lock);
    if (!mr_transfer_is_done(transfer)) {
        transfer->is_overdue = now >= transfer->deadline + ANSWER_TIME;
        if (!transfer->is_overdue)
            mr_deadlines_add(peer->engine, transfer, transfer->deadline + ANSWER_TIME);
        if (transfer->is_overdue || !has_letter_left(transfer))
            mr_transfer_abort(transfer, &error);
    }
    pthread_mutex_unlock(&peer->lock);
}

bool mr_transfer_uses_memory(struct mr_transfer *transfer)
{
    if (mr_transfer_is_done(transfer))
        return false;
    pthread_mutex_lock(&transfer->peer->lock);
    bool uses_memory = transfer->plan.pair_count;
    pthread_mutex_unlock(&transfer->peer->lock);
    return uses_memory;
}
