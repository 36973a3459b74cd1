#include "link/link.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "link/context.h"
#include "link/outbox.h"
#include "link/peer.h"
#include "link/remotes.h"

void *mesh_link_new(size_t size, const struct mesh_transport *transport, struct mesh_peer *peer)
{
    struct mesh_link *link = mesh_alloc_zeroed(size);
    link->transport = transport;
    atomic_init(&link->refs, 1);
    link->peer = mesh_peer_ref(peer);
    link->id = atomic_fetch_add(&peer->context->last_id, 1) + 1;
    mesh_control_init(&link->control, -1);
    atomic_init(&link->clocks.permit_end, MESH_NEVER);
    pthread_mutex_init(&link->lifecycle, NULL);
    mesh_list_init(&link->fences.releases);
    mesh_list_init(&link->ams_sent);
    mesh_list_init(&link->unended_writes);
    mesh_list_init(&link->monitor_node);
    return link;
}

void mesh_link_add_lane(struct mesh_link *link, struct mesh_lane *lane)
{
    assert(link->lane_count < MESH_MAX_LANES && !link->is_started);
    mesh_lane_init(lane, link);
    for (unsigned i = 0; i < link->lane_count; i++)
        if (link->lanes[i]->queues & lane->queues & ~(1u << MESH_QUEUE_EXPRESS))
            link->lanes[i]->is_striped = lane->is_striped = true;
    link->lanes[link->lane_count++] = lane;
}

void mesh_link_note(struct mesh_link *link, const char *format, ...)
{
    if (atomic_load(&link->note))
        return;
    char text[sizeof link->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char *note = mesh_alloc_copy(text, strlen(text) + 1), *none = NULL;
    if (!atomic_compare_exchange_strong(&link->note, &none, note))
        free(note);
}

void mesh_link_fail_with_goodbye(struct mesh_link *link, const char *reason, const char *goodbye)
{
    struct mesh_peer *peer = link->peer;
    pthread_mutex_lock(&peer->lock);
    bool is_first = !atomic_load(&link->failed);
    if (is_first) {
        /* This is sent under the lock. Otherwise the peer's reaction to it could be recorded as the
         * cause of the failure. */
        if (goodbye)
            mesh_control_send(&link->control, MESH_FRAME_GOODBYE, goodbye, strlen(goodbye));
        mesh_fail(&link->error, MESH_PEER_UNAVAILABLE, "lost the link to peer '%s': %s",
                  peer->alias, reason);
        atomic_store(&link->failed, true);
        mesh_peer_detach(link, &link->error);
    }
    pthread_mutex_unlock(&peer->lock);
    if (is_first)
        mesh_context_wake_monitor(peer->context);
}

void mesh_link_fail(struct mesh_link *link, const char *format, ...)
{
    char cause[sizeof link->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    mesh_black_hole_explain(link, cause, sizeof cause);
    mesh_link_fail_with_goodbye(link, cause, NULL);
}

/* This bit of `users` says that the link is closed. The transport's `close` is run by whichever
 * thread finishes last: the closing one, or a user that is still registering memory. Registering
 * can take seconds, and the monitor thread must not wait for it. */
#define CLOSING (UINT32_C(1) << 31)

static void close_transport(struct mesh_link *link)
{
    if (link->transport->close)
        link->transport->close(link);
}

bool mesh_link_acquire(struct mesh_link *link)
{
    uint32_t users = atomic_load(&link->users);
    while (!(users & CLOSING) && !atomic_load(&link->failed))
        if (atomic_compare_exchange_weak(&link->users, &users, users + 1))
            return true;
    return false;
}

void mesh_link_release(struct mesh_link *link)
{
    if (atomic_fetch_sub(&link->users, 1) == (CLOSING | 1))
        close_transport(link);
}

void mesh_link_close(struct mesh_link *link)
{
    struct mesh_peer *peer = link->peer;
    pthread_mutex_lock(&link->lifecycle);
    if (!link->is_closed) {
        link->is_closed = true;
        mesh_dialogue_forget(link);
        for (unsigned i = 0; i < link->lane_count; i++)
            mesh_lane_close(link->lanes[i]);
        if (!atomic_fetch_or(&link->users, CLOSING))
            close_transport(link);
        if (link->is_started) {
            pthread_mutex_lock(&peer->lock);
            mesh_remotes_drop_rkeys(peer);
            mesh_outbox_close(link);
            /* A peer that has sent no heartbeat never finished setting the link up. */
            bool is_fault = link->clocks.is_known && !atomic_load(&link->heard_goodbye);
            pthread_mutex_unlock(&peer->lock);
            mesh_events_post(&peer->context->events, MESH_EVENT_LINK_DOWN, link->id, is_fault,
                             link->error.message, strlen(link->error.message));
        }
    }
    pthread_mutex_unlock(&link->lifecycle);
}

bool mesh_link_is_quiesced(struct mesh_link *link)
{
    pthread_mutex_lock(&link->lifecycle);
    bool is_quiesced =
        link->is_closed && (!link->transport->is_quiesced || link->transport->is_quiesced(link));
    pthread_mutex_unlock(&link->lifecycle);
    return is_quiesced;
}

void mesh_link_unref(struct mesh_link *link)
{
    if (atomic_fetch_sub(&link->refs, 1) != 1)
        return;
    assert(link->is_closed);
    if (link->transport->destroy)
        link->transport->destroy(link);
    for (unsigned i = 0; i < link->lane_count; i++)
        mesh_lane_free(link->lanes[i]);
    mesh_list_free_all(&link->fences.releases);
    mesh_map_clear(&link->admitted_writes);
    mesh_control_close(&link->control);
    mesh_peer_unref(link->peer);
    free(link->note);
    free(link);
}

bool mesh_link_pack_rkey(struct mesh_link *link, struct mesh_region *region, void **packed,
                         size_t *length, struct mesh_error *error)
{
    const struct mesh_transport *transport = link->transport;
    *packed = NULL;
    *length = 0;
    if (!mesh_link_acquire(link)) {
        *error = link->error;
        return false;
    }
    mesh_region_acquire(region);
    bool ok =
        !atomic_load(&region->withdrawn) ||
        mesh_fail(error, MESH_STALE_REGION, "region '%s' has been unregistered", region->name);
    /* A region that peers may not access has no packed rkey, since its key must not leave here. */
    if (ok && region->access && transport->register_memory) {
        struct mesh_pinning pinning = {.peer = link->peer, .region = region};
        mesh_pinning_begin(&pinning);
        ok = transport->register_memory(link, region, error);
        mesh_pinning_end(&pinning);
    }
    if (ok && region->access && transport->pack_rkey)
        *packed = transport->pack_rkey(link, region, length);
    mesh_region_release(region);
    mesh_link_release(link);
    return ok;
}

void mesh_link_notify_lanes(struct mesh_link *link)
{
    for (unsigned i = 0; i < link->lane_count; i++)
        mesh_progress_notify(&link->lanes[i]->pollable);
}

static bool is_waiting(struct mesh_link *link, int queue)
{
    return atomic_load_explicit(&link->peer->waiting, memory_order_acquire) >> queue & 1;
}

void mesh_link_push(struct mesh_link *link, int queue)
{
    for (unsigned i = 0; i < link->lane_count && is_waiting(link, queue); i++) {
        struct mesh_lane *lane = link->lanes[i];
        if (mesh_lane_serves(lane, queue) && lane->by_caller && lane->ops.post)
            mesh_lane_post(lane);
    }
    for (unsigned i = 0; i < link->lane_count && is_waiting(link, queue); i++) {
        struct mesh_lane *lane = link->lanes[i];
        if (mesh_lane_serves(lane, queue) && lane->pollable.thread &&
            !atomic_load(&lane->pollable.borrowed))
            mesh_progress_notify(&lane->pollable);
    }
}
