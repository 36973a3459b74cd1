#include "engine/submit.h"

#include "engine/cuda_wait.h"
#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

/* The regions need not be acquired here, because the peer's lock is held. No region is retired
 * until mesh_peer_purge has taken that lock. */
static bool move_at_once(struct mesh_transfer *transfer, struct mesh_peer *peer)
{
    struct mesh_link *link = peer->link;
    const struct mesh_plan *plan = &transfer->plan;
    if (!link || !link->transport->move_at_once || link->is_draining || link->slices_in_flight ||
        transfer->am || transfer->lease || transfer->cuda_events || plan->involves_gpu ||
        !plan->bytes || !link->transport->move_at_once(link, plan))
        return false;
    transfer->ended_at = mesh_now();
    mesh_counts_add_success(&peer->counts, plan->op, plan->bytes,
                            transfer->ended_at - transfer->submitted_at);
    transfer->path = "host";
    atomic_store_explicit(&transfer->state, MESH_TRANSFER_DONE, memory_order_relaxed);
    return true;
}

bool mesh_transfer_start(struct mesh_transfer *transfer, struct mesh_peer *peer,
                         struct mesh_caller *caller, struct mesh_error *error)
{
    struct mesh_plan *plan = &transfer->plan;
    pthread_mutex_lock(&peer->lock);
    if (!mesh_peer_check(peer, plan, error)) {
        pthread_mutex_unlock(&peer->lock);
        return false;
    }
    if (move_at_once(transfer, peer)) {
        pthread_mutex_unlock(&peer->lock);
        if (plan->strided_list)
            mesh_plan_free(plan); /* This releases the regions that the plan acquired. */
        return true;
    }
    transfer->peer = mesh_peer_ref(peer);
    transfer->uncut = (struct mesh_cursor){plan->pieces, 0};
    for (size_t i = 0; i < plan->pair_count; i++) {
        mesh_region_acquire(plan->pairs[i].local);
        plan->pairs[i].remote->users++;
    }
    /* One reference lasts until the transfer is done. */
    atomic_store_explicit(&transfer->refs, 2, memory_order_relaxed);
    if (transfer->is_delivery)
        mesh_deliveries_begin(&peer->context->deliveries, transfer);
    if (transfer->deadline != MESH_NEVER)
        mesh_deadlines_add(peer->context, transfer, transfer->deadline);
    if (transfer->am) {
        transfer->am->transfer = transfer;
        mesh_list_append(&peer->outbox[transfer->am->header.kind], &transfer->am->node);
    }
    if (transfer->cuda_events) {
        struct mesh_cuda_event *cuda_events = transfer->cuda_events;
        transfer->cuda_events = NULL;
        mesh_list_append(&peer->cuda_waiting, &transfer->node);
        pthread_mutex_unlock(&peer->lock);
        mesh_cuda_wait_add(transfer, cuda_events);
        return true;
    }
    bool is_large = plan->bytes > MESH_INLINE_BYTES;
    bool needs_prepare = !mesh_peer_place(peer, transfer);
    int queue = transfer->queue;
    struct mesh_link *link = queue == MESH_NO_QUEUE ? NULL : mesh_link_ref(peer->link);
    pthread_mutex_unlock(&peer->lock);

    if (is_large || needs_prepare)
        caller->will_block(caller);
    if (needs_prepare)
        mesh_peer_resume(peer);
    if (link) {
        mesh_link_push(link, queue);
        mesh_link_unref(link);
        if (!mesh_transfer_is_done(transfer))
            mesh_caller_note_call(transfer->submitted_at, transfer->started_at = mesh_now());
    }
    return true;
}
