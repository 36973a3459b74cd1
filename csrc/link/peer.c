#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

#include "link/context.h"
#include "link/lease_use.h"
#include "link/link.h"
#include "link/outbox.h"
#include "link/remotes.h"

struct mesh_peer *mesh_peer_new(struct mesh_context *context, const char *alias)
{
    struct mesh_peer *peer = mesh_alloc_zeroed(sizeof *peer);
    atomic_init(&peer->refs, 1);
    peer->context = mesh_context_ref(context);
    peer->id = atomic_fetch_add(&context->last_id, 1) + 1;
    peer->alias = mesh_alloc_copy(alias, strlen(alias) + 1);
    pthread_mutex_init(&peer->lock, NULL);
    for (int i = 0; i < MESH_QUEUE_COUNT; i++)
        mesh_queue_init(&peer->queues[i]);
    for (int kind = 0; kind < MESH_AM_KINDS; kind++)
        mesh_list_init(&peer->outbox[kind]);
    mesh_list_init(&peer->parked);
    mesh_list_init(&peer->cuda_waiting);
    mesh_list_init(&peer->answer_waiting);
    return peer;
}

void mesh_peer_unref(struct mesh_peer *peer)
{
    if (atomic_fetch_sub(&peer->refs, 1) != 1)
        return;
    mesh_remotes_forget(peer);
    mesh_map_clear(&peer->leased);
    mesh_map_clear(&peer->remap_checks);
    pthread_mutex_destroy(&peer->lock);
    mesh_context_unref(peer->context);
    free(peer->ended);
    free(peer->alias);
    free(peer);
}

bool mesh_peer_check(struct mesh_peer *peer, const struct mesh_plan *plan, struct mesh_error *error)
{
    if (peer->ended) {
        *error = *peer->ended;
        return false;
    }
    for (const struct mesh_pair *pair = plan->pairs; pair < plan->pairs + plan->pair_count;
         pair++) {
        /* A transfer that found its region by address does not fail when that region is withdrawn.
         * Retiring the region waits for the transfer instead. */
        if (!pair->has_acquired_local && atomic_load(&pair->local->withdrawn))
            return mesh_fail(error, MESH_STALE_REGION,
                             "local region '%s' was unregistered after this handle was made; "
                             "use the handle of its current registration",
                             pair->local->name);
        if (pair->remote->revoked || (peer->link && !pair->remote->rkey))
            return mesh_fail(error, MESH_STALE_REGION,
                             "peer '%s' unregistered '%s' after this handle was made; "
                             "call get_handle again",
                             peer->alias, pair->remote->name);
    }
    return true;
}

static bool is_ready(struct mesh_link *link, const struct mesh_plan *plan)
{
    return !link->transport->is_ready || link->transport->is_ready(link, plan);
}

static void set_waiting(struct mesh_peer *peer, int queue, bool waiting)
{
    unsigned others = atomic_load_explicit(&peer->waiting, memory_order_relaxed) & ~(1u << queue);
    atomic_store_explicit(&peer->waiting, others | (unsigned)waiting << queue,
                          memory_order_release);
}

void mesh_peer_park(struct mesh_peer *peer, struct mesh_transfer *transfer)
{
    if (mesh_list_is_empty(&peer->parked))
        mesh_events_post(&peer->context->events, MESH_EVENT_PARKED, peer->id, 0, NULL, 0);
    mesh_list_append(&peer->parked, &transfer->node);
}

static const char *gpu_path(struct mesh_link *link, const struct mesh_transfer *transfer)
{
    const struct mesh_transport *transport = link->transport;
    const char *path =
        transport->gpu_path ? transport->gpu_path(link, &transfer->plan, transfer->queue) : NULL;
    return path ? path : "staged";
}

void mesh_peer_enqueue(struct mesh_peer *peer, struct mesh_transfer *transfer)
{
    struct mesh_link *link = peer->link;
    atomic_store_explicit(&transfer->queue, link->transport->route(link, &transfer->plan),
                          memory_order_relaxed);
    transfer->path = transfer->plan.involves_gpu ? gpu_path(link, transfer) : "host";
    mesh_queue_add(&peer->queues[transfer->queue], &transfer->node, transfer->plan.bytes);
    set_waiting(peer, transfer->queue, true);
}

bool mesh_peer_place(struct mesh_peer *peer, struct mesh_transfer *transfer)
{
    struct mesh_link *link = peer->link;
    if (!link || link->is_draining) {
        mesh_peer_park(peer, transfer);
    } else if (!transfer->plan.piece_count) {
        mesh_transfer_try_finish(transfer);
    } else if (!is_ready(link, &transfer->plan)) {
        mesh_list_append(&peer->parked, &transfer->node);
        return false;
    } else if (transfer->lease && transfer->plan.op == MESH_WRITE) {
        mesh_lease_use_announce(transfer);
    } else {
        mesh_peer_enqueue(peer, transfer);
    }
    return true;
}

void mesh_peer_dequeue(struct mesh_peer *peer, struct mesh_transfer *transfer)
{
    mesh_list_remove(&transfer->node);
    if (transfer->queue == MESH_NO_QUEUE)
        return;
    struct mesh_queue *queue = &peer->queues[transfer->queue];
    mesh_queue_note_removal(queue, transfer->plan.bytes);
    set_waiting(peer, transfer->queue, queue->occupied);
}

void mesh_peer_attach(struct mesh_link *link)
{
    pthread_mutex_lock(&link->peer->lock);
    if (link->peer->newest_link == link)
        link->peer->link = link;
    pthread_mutex_unlock(&link->peer->lock);
}

bool mesh_peer_drain(struct mesh_link *link)
{
    struct mesh_peer *peer = link->peer;
    pthread_mutex_lock(&peer->lock);
    link->is_draining = true;
    bool is_busy = peer->link == link && (atomic_load(&peer->waiting) || link->slices_in_flight ||
                                          !mesh_list_is_empty(&link->ams_sent) ||
                                          !mesh_list_is_empty(&peer->answer_waiting));
    pthread_mutex_unlock(&peer->lock);
    return !is_busy;
}

static void abort_all(struct mesh_list *transfers, const struct mesh_error *error)
{
    MESH_LIST_EACH(struct mesh_transfer, transfer, transfers, node)
    mesh_transfer_abort(transfer, error);
}

void mesh_peer_detach(struct mesh_link *link, const struct mesh_error *error)
{
    struct mesh_peer *peer = link->peer;
    if (peer->newest_link != link)
        return;
    peer->link = peer->newest_link = NULL;
    for (int i = 0; i < MESH_QUEUE_COUNT; i++)
        while (peer->queues[i].occupied)
            abort_all(&peer->queues[i].classes[__builtin_ctz(peer->queues[i].occupied)], error);
    abort_all(&peer->answer_waiting, error);
    if (!link->is_draining)
        abort_all(&peer->cuda_waiting, error);
    mesh_outbox_detach(link, error);
    if (!mesh_list_is_empty(&peer->parked))
        mesh_events_post(&peer->context->events, MESH_EVENT_PARKED, peer->id, 0, NULL, 0);
}

static bool prepare_memory(struct mesh_link *link, const struct mesh_plan *plan,
                           struct mesh_error *error)
{
    if (!link->transport->prepare || !mesh_link_acquire(link))
        return true;
    bool is_prepared = link->transport->prepare(link, plan, error);
    mesh_link_release(link);
    return is_prepared;
}

/* Needs the peer's lock. A link that cannot stage the transfer starts to drain, which parks it. */
static void place_prepared(struct mesh_link *link, struct mesh_transfer *transfer)
{
    struct mesh_peer *peer = link->peer;
    if (peer->link != link) {
        /* The link was replaced meanwhile, and the caller wakes only the lanes of this one. */
        mesh_peer_park(peer, transfer);
        return;
    }
    if (!link->is_draining && transfer->plan.piece_count && link->transport->needs_staging &&
        link->transport->needs_staging(link, &transfer->plan)) {
        link->is_draining = true;
        mesh_events_post(&peer->context->events, MESH_EVENT_NEEDS_STAGING, link->id, 0, NULL, 0);
    }
    mesh_peer_place(peer, transfer);
}

void mesh_peer_resume(struct mesh_peer *peer)
{
    pthread_mutex_lock(&peer->lock);
    while (peer->link && !peer->link->is_draining && !mesh_list_is_empty(&peer->parked)) {
        struct mesh_transfer *transfer = MESH_OWNER(peer->parked.next, struct mesh_transfer, node);
        struct mesh_link *link = mesh_link_ref(peer->link);
        struct mesh_error error;
        mesh_list_remove(&transfer->node);
        transfer->users++;
        pthread_mutex_unlock(&peer->lock);

        bool is_prepared = prepare_memory(link, &transfer->plan, &error);

        pthread_mutex_lock(&peer->lock);
        transfer->users--;
        if (transfer->error)
            mesh_transfer_try_finish(transfer);
        else if (!is_prepared || !mesh_peer_check(peer, &transfer->plan, &error))
            mesh_transfer_abort(transfer, &error);
        else
            place_prepared(link, transfer);
        pthread_mutex_unlock(&peer->lock);

        /* A thread that waits for this transfer is asleep, so the progress threads must drive
         * it. */
        for (unsigned i = 0; i < link->lane_count; i++)
            mesh_lane_wake(link->lanes[i]);
        mesh_link_unref(link);
        pthread_mutex_lock(&peer->lock);
    }
    pthread_mutex_unlock(&peer->lock);
}

void mesh_peer_fail_parked(struct mesh_peer *peer, const struct mesh_error *error)
{
    pthread_mutex_lock(&peer->lock);
    abort_all(&peer->parked, error);
    abort_all(&peer->cuda_waiting, error);
    pthread_mutex_unlock(&peer->lock);
}

void mesh_peer_end(struct mesh_peer *peer, const struct mesh_error *error)
{
    pthread_mutex_lock(&peer->lock);
    if (!peer->ended)
        peer->ended = mesh_alloc_copy(error, sizeof *error);
    abort_all(&peer->parked, error);
    abort_all(&peer->cuda_waiting, error);
    mesh_remotes_forget(peer);
    pthread_mutex_unlock(&peer->lock);
}

static void purge(struct mesh_peer *peer, struct mesh_list *transfers)
{
    struct mesh_error error;
    MESH_LIST_EACH(struct mesh_transfer, transfer, transfers, node)
    if (!mesh_peer_check(peer, &transfer->plan, &error))
        mesh_transfer_abort(transfer, &error);
}

void mesh_peer_purge_locked(struct mesh_peer *peer)
{
    for (int i = 0; i < MESH_QUEUE_COUNT; i++)
        for (unsigned left = peer->queues[i].occupied; left; left &= left - 1)
            purge(peer, &peer->queues[i].classes[__builtin_ctz(left)]);
    purge(peer, &peer->parked);
    purge(peer, &peer->cuda_waiting);
    purge(peer, &peer->answer_waiting);
}

void mesh_peer_purge(struct mesh_peer *peer)
{
    pthread_mutex_lock(&peer->lock);
    mesh_peer_purge_locked(peer);
    pthread_mutex_unlock(&peer->lock);
}
