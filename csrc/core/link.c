#include "core/link.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "core/engine.h"
#include "core/outbox.h"
#include "core/peer.h"

void *mr_link_new(size_t size, const struct mr_transport *transport, struct mr_peer *peer)
{
    struct mr_link *link = mr_alloc_zeroed(size);
    link->transport = transport;
    atomic_init(&link->refs, 1);
    link->peer = mr_peer_ref(peer);
    link->id = atomic_fetch_add(&peer->engine->last_id, 1) + 1;
    mr_control_init(&link->control, -1);
    atomic_init(&link->clocks.lease_end, MR_NEVER);
    pthread_mutex_init(&link->lifecycle, NULL);
    mr_list_init(&link->fences.releases);
    mr_list_init(&link->letters_sent);
    mr_list_init(&link->monitor_node);
    return link;
}

void mr_link_add_lane(struct mr_link *link, struct mr_lane *lane)
{
    assert(link->lane_count < MR_MAX_LANES && !link->is_started);
    mr_lane_init(lane, link);
    for (unsigned i = 0; i < link->lane_count; i++)
        if (link->lanes[i]->queues & lane->queues & ~(1u << MR_QUEUE_EXPRESS))
            link->lanes[i]->is_striped = lane->is_striped = true;
    link->lanes[link->lane_count++] = lane;
}

bool mr_link_start(struct mr_link *link, int control_fd, uint64_t heartbeat_period,
                   struct mr_error *error)
{
    struct mr_peer *peer = link->peer;
    mr_fd_own(control_fd);
    pthread_mutex_lock(&link->lifecycle);
    pthread_mutex_lock(&peer->lock);
    bool ok = !link->is_started && !atomic_load(&link->failed) && !peer->newest_link;
    if (ok) {
        peer->newest_link = link;
        link->is_started = true;
        link->control.fd = control_fd;
        link->heartbeat_period = heartbeat_period;
    }
    pthread_mutex_unlock(&peer->lock);
    if (!ok) {
        mr_fd_close(&control_fd);
        mr_fail(error, MR_PEER_UNAVAILABLE, "the link to peer '%s' was closed during set-up",
                peer->alias);
    }
    if (ok)
        mr_heartbeat_start(link);
    for (unsigned i = 0; ok && i < link->lane_count; i++)
        ok = mr_lane_start(link->lanes[i], error);
    ok = ok && mr_monitor_add(&peer->engine->monitor, link, error);
    pthread_mutex_unlock(&link->lifecycle);
    return ok;
}

void mr_link_part(struct mr_link *link, const char *reason, const char *goodbye)
{
    struct mr_peer *peer = link->peer;
    pthread_mutex_lock(&peer->lock);
    bool is_first = !atomic_load(&link->failed);
    if (is_first) {
        /* Under the lock, or the peer's reaction to it could be taken for the cause. */
        if (goodbye)
            mr_control_send(&link->control, MR_FRAME_GOODBYE, goodbye, strlen(goodbye));
        mr_fail(&link->error, MR_PEER_UNAVAILABLE, "lost the link to peer '%s': %s", peer->alias,
                reason);
        atomic_store(&link->failed, true);
        mr_peer_detach(link, &link->error);
    }
    pthread_mutex_unlock(&peer->lock);
    if (is_first)
        mr_monitor_notify(&peer->engine->monitor);
}

void mr_link_fail(struct mr_link *link, const char *format, ...)
{
    struct mr_error cause;
    va_list arguments;
    va_start(arguments, format);
    mr_vfail(&cause, MR_PEER_UNAVAILABLE, format, arguments);
    va_end(arguments);
    mr_link_part(link, cause.message, NULL);
}

/* The transport's state is released by whoever is last: the closer, or a visitor that is still
 * pinning memory. That can take seconds, for which the monitor must not wait. */
#define CLOSING (UINT32_C(1) << 31)

static void close_transport(struct mr_link *link)
{
    if (link->transport->close)
        link->transport->close(link);
}

bool mr_link_enter(struct mr_link *link)
{
    uint32_t visitors = atomic_load(&link->visitors);
    while (!(visitors & CLOSING) && !atomic_load(&link->failed))
        if (atomic_compare_exchange_weak(&link->visitors, &visitors, visitors + 1))
            return true;
    return false;
}

void mr_link_leave(struct mr_link *link)
{
    if (atomic_fetch_sub(&link->visitors, 1) == (CLOSING | 1))
        close_transport(link);
}

void mr_link_close(struct mr_link *link)
{
    struct mr_peer *peer = link->peer;
    pthread_mutex_lock(&link->lifecycle);
    if (!link->is_closed) {
        link->is_closed = true;
        for (unsigned i = 0; i < link->lane_count; i++)
            mr_lane_close(link->lanes[i]);
        if (!atomic_fetch_or(&link->visitors, CLOSING))
            close_transport(link);
        if (link->is_started) {
            pthread_mutex_lock(&peer->lock);
            mr_remotes_unbind(peer);
            mr_outbox_close(link);
            pthread_mutex_unlock(&peer->lock);
            mr_events_post(&peer->engine->events, MR_EVENT_LINK_DOWN, link->id, 0,
                           link->error.message, strlen(link->error.message));
        }
    }
    pthread_mutex_unlock(&link->lifecycle);
}

bool mr_link_is_quiet(struct mr_link *link)
{
    pthread_mutex_lock(&link->lifecycle);
    bool is_quiet =
        link->is_closed && (!link->transport->is_quiet || link->transport->is_quiet(link));
    pthread_mutex_unlock(&link->lifecycle);
    return is_quiet;
}

void mr_link_unref(struct mr_link *link)
{
    if (atomic_fetch_sub(&link->refs, 1) != 1)
        return;
    assert(link->is_closed);
    if (link->transport->destroy)
        link->transport->destroy(link);
    for (unsigned i = 0; i < link->lane_count; i++)
        mr_lane_free(link->lanes[i]);
    mr_fences_free(&link->fences);
    mr_control_close(&link->control);
    mr_peer_unref(link->peer);
    free(link);
}

bool mr_link_grant(struct mr_link *link, struct mr_region *region, void **grant, size_t *length,
                   struct mr_error *error)
{
    const struct mr_transport *transport = link->transport;
    *grant = NULL;
    *length = 0;
    if (!mr_link_enter(link)) {
        *error = link->error;
        return false;
    }
    mr_region_enter(region);
    bool ok = !atomic_load(&region->withdrawn) ||
              mr_fail(error, MR_STALE_REGION, "region '%s' has been unregistered", region->name);
    /* A region that peers may not touch has nothing to grant: its key must not travel. */
    if (ok && region->access && transport->pin)
        ok = transport->pin(link, region, error);
    if (ok && region->access && transport->grant)
        *grant = transport->grant(link, region, length);
    mr_region_leave(region);
    mr_link_leave(link);
    return ok;
}

void mr_link_notify_lanes(struct mr_link *link)
{
    for (unsigned i = 0; i < link->lane_count; i++)
        if (link->lanes[i]->loop)
            mr_loop_notify(link->lanes[i]);
}

static bool is_waiting(struct mr_link *link, int queue)
{
    return atomic_load_explicit(&link->peer->waiting, memory_order_acquire) >> queue & 1;
}

void mr_link_push(struct mr_link *link, int queue)
{
    for (unsigned i = 0; i < link->lane_count && is_waiting(link, queue); i++) {
        struct mr_lane *lane = link->lanes[i];
        if (mr_lane_serves(lane, queue) && lane->by_caller && lane->ops->post)
            mr_lane_post(lane);
    }
    for (unsigned i = 0; i < link->lane_count && is_waiting(link, queue); i++) {
        struct mr_lane *lane = link->lanes[i];
        if (mr_lane_serves(lane, queue) && lane->loop && !atomic_load(&lane->borrowed))
            mr_loop_notify(lane);
    }
}
