#include "link/transfer.h"

#include <stdlib.h>

#include "cuda/event.h"
#include "link/context.h"
#include "link/lease_use.h"
#include "link/link.h"
#include "link/outbox.h"
#include "link/peer.h"
#include "link/remap_check.h"
#include "link/remotes.h"

/* Past a deadline a healthy target gets this long to answer, so that the outcome is certain. */
#define ACK_TIME (50 * MESH_MILLISECOND)

struct mesh_transfer *mesh_transfer_new(struct mesh_transfer *reused)
{
    struct mesh_transfer *transfer = reused ? reused : malloc(sizeof *transfer);
    if (!transfer)
        return NULL;
    atomic_init(&transfer->state, 0);
    atomic_init(&transfer->refs, 1);
    transfer->peer = NULL;
    transfer->context = NULL;
    transfer->am = NULL;
    transfer->cuda_events = NULL;
    transfer->path = NULL;
    transfer->started_at = 0;
    transfer->submitted_at = mesh_now();
    transfer->lease = NULL;
    transfer->remap_check = 0;
    transfer->join = NULL;
    transfer->parts = NULL;
    transfer->error = NULL;
    mesh_list_init(&transfer->node);
    atomic_init(&transfer->queue, MESH_NO_QUEUE);
    transfer->users = 0;
    transfer->deadline = MESH_NEVER;
    transfer->is_delivery = transfer->is_receive = transfer->claims = transfer->is_overdue = false;
    transfer->recipient = NULL;
    transfer->heap_index = 0;
    transfer->is_loss = false;
    return transfer;
}

struct mesh_transfer *mesh_transfer_new_peerless(struct mesh_context *context)
{
    struct mesh_transfer *transfer = mesh_transfer_new(NULL);
    if (transfer) {
        atomic_init(&transfer->refs, 2); /* One reference lasts until it is done. */
        transfer->context = mesh_context_ref(context);
        transfer->receive_queue = NULL;
        atomic_init(&transfer->is_unwanted, false);
        transfer->copied = 0;
        transfer->backup = NULL;
        mesh_plan_init(&transfer->plan, MESH_READ, 0, 0, NULL);
    }
    return transfer;
}

void mesh_transfer_unref(struct mesh_transfer *transfer)
{
    if (atomic_load_explicit(&transfer->refs, memory_order_acquire) != 1 &&
        atomic_fetch_sub(&transfer->refs, 1) != 1)
        return;
    mesh_plan_free(&transfer->plan);
    if (transfer->peer)
        mesh_peer_unref(transfer->peer);
    if (transfer->am)
        mesh_am_free(transfer->am);
    if (transfer->cuda_events)
        mesh_cuda_event_free(transfer->cuda_events);
    if (transfer->context) {
        free(transfer->backup);
        free(transfer->join);
        mesh_context_unref(transfer->context);
    }
    free(transfer->lease);
    free(transfer->error);
    free(transfer);
}

void mesh_transfer_try_finish(struct mesh_transfer *transfer)
{
    if (transfer->users || mesh_list_is_linked(&transfer->node))
        return;
    struct mesh_plan *plan = &transfer->plan;
    if (plan->involves_gpu && plan->piece_count && !transfer->error)
        mesh_remap_check_ask(transfer);
    for (size_t i = 0; i < plan->pair_count; i++) {
        mesh_region_release(plan->pairs[i].local);
        mesh_remote_release(plan->pairs[i].remote);
    }
    mesh_plan_free(plan);
    atomic_store_explicit(&transfer->queue, MESH_NO_QUEUE, memory_order_relaxed);
    if (transfer->remap_check && mesh_remap_check_must_wait(transfer))
        return;
    if (transfer->lease && mesh_lease_use_must_wait(transfer))
        return;
    if (!transfer->am || !mesh_outbox_must_wait(transfer))
        mesh_transfer_finish(transfer);
}

void mesh_transfer_finish(struct mesh_transfer *transfer)
{
    struct mesh_peer *peer = transfer->peer;
    struct mesh_context *context = peer ? peer->context : transfer->context;
    transfer->ended_at = mesh_now();
    if (peer && transfer->error)
        peer->counts.errors[transfer->error->status]++;
    else if (peer && transfer->plan.bytes)
        mesh_counts_add_success(&peer->counts, transfer->plan.op, transfer->plan.bytes,
                                transfer->ended_at - transfer->submitted_at);
    if (transfer->deadline != MESH_NEVER)
        mesh_deadlines_remove(&context->deadlines, transfer);
    if (transfer->is_delivery)
        mesh_deliveries_end(&context->deliveries, transfer);
    uint32_t before = atomic_fetch_or(&transfer->state, MESH_TRANSFER_DONE);
    if (before && peer)
        atomic_fetch_sub(&peer->unattended, 1);
    if (before & MESH_TRANSFER_SLEPT_ON)
        mesh_futex_wake(&transfer->state);
    if (before & MESH_TRANSFER_WATCHED)
        mesh_events_post(&context->events, MESH_EVENT_DONE, (uintptr_t)transfer, 0, NULL, 0);
    if (before & MESH_TRANSFER_JOINED)
        mesh_join_queue_post(context, transfer);
    /* Whoever holds the peer's lock also holds the peer, so this is not its last reference. */
    mesh_transfer_unref(transfer);
}

void mesh_transfer_abort(struct mesh_transfer *transfer, const struct mesh_error *error)
{
    struct mesh_link *link = transfer->peer->link;
    if (!transfer->error)
        transfer->error = mesh_alloc_copy(error, sizeof *error);
    else if (transfer->plan.op == MESH_WRITE && error->status == MESH_PEER_UNAVAILABLE &&
             transfer->error->status != MESH_TIMED_OUT)
        /* Any other error would tell the caller that no more bytes can land. */
        *transfer->error = *error;
    for (unsigned i = 0; transfer->users && link && i < link->lane_count; i++) {
        struct mesh_lane *lane = link->lanes[i];
        if (lane->ops.abandon && !atomic_exchange(&lane->must_abandon, true))
            mesh_progress_notify(&lane->pollable);
    }
    mesh_peer_dequeue(transfer->peer, transfer);
    mesh_transfer_try_finish(transfer);
}

static bool is_am_sent(const struct mesh_transfer *transfer)
{
    return transfer->am && transfer->am->state == MESH_AM_SENT;
}

bool mesh_transfer_cancel(struct mesh_transfer *transfer)
{
    if (mesh_transfer_is_done(transfer))
        return false;
    struct mesh_peer *peer = transfer->peer;
    struct mesh_error error;
    mesh_fail(&error, MESH_CANCELLED,
              "the transfer with peer '%s' was cancelled; part of its bytes may have moved",
              peer->alias);
    pthread_mutex_lock(&peer->lock);
    bool in_time = !mesh_transfer_is_done(transfer) && !transfer->error && !is_am_sent(transfer);
    if (in_time) {
        transfer->recipient = NULL;
        mesh_transfer_abort(transfer, &error);
    }
    pthread_mutex_unlock(&peer->lock);
    return in_time;
}

void mesh_fail_timed_out(struct mesh_error *error, const struct mesh_peer *peer)
{
    mesh_fail(
        error, MESH_TIMED_OUT,
        "the transfer with peer '%s' was cancelled at its timeout; part of its bytes may have "
        "moved",
        peer->alias);
}

void mesh_transfer_expire(struct mesh_transfer *transfer, uint64_t now)
{
    struct mesh_peer *peer = transfer->peer;
    struct mesh_error error;
    mesh_fail_timed_out(&error, peer);
    pthread_mutex_lock(&peer->lock);
    if (!mesh_transfer_is_done(transfer)) {
        transfer->is_overdue = now >= transfer->deadline + ACK_TIME;
        if (!transfer->is_overdue)
            mesh_deadlines_add(peer->context, transfer, transfer->deadline + ACK_TIME);
        if (transfer->is_overdue || !is_am_sent(transfer))
            mesh_transfer_abort(transfer, &error);
    }
    pthread_mutex_unlock(&peer->lock);
}

bool mesh_transfer_uses_memory(struct mesh_transfer *transfer)
{
    pthread_mutex_lock(&transfer->peer->lock);
    bool uses_memory = transfer->plan.pair_count;
    pthread_mutex_unlock(&transfer->peer->lock);
    return uses_memory;
}
