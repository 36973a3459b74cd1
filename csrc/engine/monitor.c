#include "engine/monitor.h"

#include <errno.h>
#include <sys/epoll.h>

#include "engine/frames.h"
#include "engine/inbox.h"
#include "engine/join.h"
#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"
#include "tls/session.h"

enum { EVENT_BATCH = 64, FRAMES_PER_TURN = 256 };
enum { MAX_LAST_FRAMES = MESH_AM_KINDS * MESH_AM_WINDOW / MESH_AM_OVERHEAD };

/* How long a failed link waits for acks that may still be on their way. */
#define LAST_ACKS_TIME (100 * MESH_MILLISECOND)

static void dispatch(struct mesh_monitor *monitor, struct mesh_link *link,
                     const struct mesh_frame *frame)
{
    struct mesh_heartbeat heartbeat;
    struct mesh_lease_question question;
    struct mesh_loss_report report;
    if (!mesh_frame_needs_monitor(frame))
        mesh_frame_handle(link, frame);
    else if (frame->type == MESH_FRAME_HEARTBEAT &&
             mesh_frame_copy_body(frame, &heartbeat, sizeof heartbeat))
        mesh_heartbeat_receive(link, heartbeat);
    else if (frame->type == MESH_FRAME_LOSS_REPORT &&
             mesh_frame_copy_body(frame, &report, sizeof report))
        mesh_black_hole_receive(link, report);
    else if (frame->type != MESH_FRAME_LEASE_QUESTION ||
             !mesh_frame_copy_body(frame, &question, sizeof question) ||
             !mesh_lease_owner_answer(&monitor->lease_owner, link, question))
        mesh_frame_refuse(link, frame);
}

static void serve_socket(struct mesh_monitor *monitor, struct mesh_link *link)
{
    struct mesh_frame frame;
    int code = 0, served = 0;
    pthread_mutex_lock(&link->control.receive_lock);
    while (!atomic_load(&link->failed) && !(code = mesh_control_receive(&link->control, &frame))) {
        link->heard_at = mesh_now();
        dispatch(monitor, link, &frame);
        /* A caller that borrows the socket may undo the report, so no whole frame is left read. */
        if (++served >= FRAMES_PER_TURN && mesh_control_peek(&link->control, &frame) == EAGAIN) {
            mesh_control_report_again(&link->control);
            code = EAGAIN;
            break;
        }
    }
    if (code == EAGAIN)
        code = mesh_control_flush(&link->control);
    pthread_mutex_unlock(&link->control.receive_lock);
    if (code == ECONNRESET || code == EPIPE)
        mesh_link_fail(link, MESH_CLOSED_BY_PEER);
    else if (code)
        mesh_link_fail(link, "the control socket failed: %s", mesh_socket_reason(code));
}

static bool has_stalled(struct mesh_lane *lane, uint64_t now, uint64_t timeout)
{
    uint64_t turns = atomic_load_explicit(&lane->turns_moved, memory_order_relaxed);
    if (!atomic_load_explicit(&lane->pollable.busy, memory_order_relaxed))
        lane->stalled_since = 0;
    else if (turns != lane->turns_seen || !lane->stalled_since)
        lane->stalled_since = now;
    lane->turns_seen = turns;
    return lane->stalled_since && now - lane->stalled_since >= timeout;
}

static void check_liveness(struct mesh_monitor *monitor, struct mesh_link *link, uint64_t now)
{
    double seconds = (double)monitor->timeout / MESH_SECOND;
    /* If this process was the frozen one, the silence proves nothing about the peer. */
    if (now - link->next_heartbeat > link->heartbeat_period) {
        link->heard_at = now;
        for (unsigned i = 0; i < link->lane_count; i++)
            link->lanes[i]->stalled_since = 0;
    }
    /* Links with the same period send their heartbeats together, in one wake-up. */
    link->next_heartbeat = (now / link->heartbeat_period + 1) * link->heartbeat_period;
    mesh_heartbeat_send(link);

    if (now - link->heard_at >= monitor->timeout + link->heartbeat_period)
        mesh_link_fail(link,
                       "it was silent for %g s; it is frozen, or the network is down or drops "
                       "large frames",
                       seconds);
    for (unsigned i = 0; i < link->lane_count; i++)
        if (has_stalled(link->lanes[i], now, monitor->timeout))
            mesh_link_fail(link, "a transfer made no progress for %g s", seconds);
    mesh_black_hole_check(link, now);
}

/* A peer that takes a message and exits at once may break a lane before we have read its ack or
 * its goodbye. Returns whether such an ack may still come. */
static bool read_last_acks(struct mesh_link *link)
{
    struct mesh_frame frame;
    int code = 0;
    pthread_mutex_lock(&link->control.receive_lock);
    for (int i = 0; i < MAX_LAST_FRAMES && !(code = mesh_control_receive(&link->control, &frame));
         i++)
        if (frame.type == MESH_FRAME_ARRIVED || frame.type == MESH_FRAME_GOODBYE)
            mesh_frame_handle(link, &frame);
    pthread_mutex_unlock(&link->control.receive_lock);
    pthread_mutex_lock(&link->peer->lock);
    bool awaits_acks = !mesh_list_is_empty(&link->ams_sent);
    pthread_mutex_unlock(&link->peer->lock);
    return awaits_acks && code == EAGAIN;
}

/* Returns when to try again, or MESH_NEVER if the link is now closed. */
static uint64_t close_failed(struct mesh_link *link, uint64_t now, bool may_wait)
{
    if (!link->closes_at)
        link->closes_at = now + LAST_ACKS_TIME;
    if (read_last_acks(link) && may_wait && now < link->closes_at)
        return link->closes_at;
    mesh_link_close(link);
    mesh_control_close(&link->control);
    mesh_list_remove(&link->monitor_node);
    mesh_link_unref(link);
    return MESH_NEVER;
}

/* Returns whether the monitor is to stop. */
static bool take_arrivals(struct mesh_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    MESH_LIST_EACH(struct mesh_link, link, &monitor->arrivals, monitor_node)
    {
        mesh_list_remove(&link->monitor_node);
        mesh_list_append(&monitor->links, &link->monitor_node);
    }
    bool is_stopping = monitor->is_stopping;
    pthread_mutex_unlock(&monitor->lock);
    return is_stopping;
}

/* Expires the transfers that are due, and returns the time of the next deadline. */
static uint64_t expire_transfers(struct mesh_deadlines *deadlines, uint64_t now)
{
    uint64_t next = MESH_NEVER;
    for (struct mesh_transfer *due; (due = mesh_deadlines_take_due(deadlines, now, &next));) {
        if (due->peer)
            mesh_transfer_expire(due, now);
        else if (due->join)
            mesh_join_expire(due);
        else
            mesh_inbox_expire(due);
        mesh_transfer_unref(due);
    }
    return next;
}

static void *thread_main(void *argument)
{
    struct mesh_monitor *monitor = argument;
    uint64_t next_check = MESH_NEVER, next_pause = MESH_NEVER;
    for (bool is_stopping = false; !is_stopping;) {
        struct epoll_event events[EVENT_BATCH];
        int count = epoll_wait(monitor->poller, events, EVENT_BATCH,
                               mesh_poller_timeout(mesh_now(), MESH_MIN(next_check, next_pause)));
        bool was_notified = false;
        for (int i = 0; i < count; i++) {
            struct mesh_link *link = events[i].data.ptr;
            if (link)
                serve_socket(monitor, link);
            was_notified |= !link || atomic_load(&link->failed);
        }
        uint64_t now = mesh_now();
        next_pause = mesh_dialogue_check(&monitor->context->dialogue, now);
        next_check = MESH_MIN(next_check, monitor->lease_owner.reviews_at);
        if (!was_notified && now < next_check)
            continue;

        is_stopping = take_arrivals(monitor);
        now = mesh_now();
        next_check = expire_transfers(&monitor->context->deadlines, now);
        MESH_LIST_EACH(struct mesh_link, link, &monitor->links, monitor_node)
        {
            if (is_stopping)
                mesh_link_fail(link, "this agent was shut down");
            else if (now >= link->next_heartbeat)
                check_liveness(monitor, link, now);
            uint64_t due = atomic_load(&link->failed) ? close_failed(link, now, !is_stopping)
                                                      : link->next_heartbeat;
            next_check = MESH_MIN(next_check, due);
        }
        mesh_lease_owner_review(&monitor->lease_owner, now);
        uint64_t next_sweep = mesh_leases_sweep(&monitor->context->leases, now);
        next_check = MESH_MIN(next_check, MESH_MIN(next_sweep, monitor->lease_owner.reviews_at));
        mesh_joins_advance(monitor->context);
    }
    mesh_lease_owner_stop(&monitor->lease_owner);
    return NULL;
}

bool mesh_monitor_start(struct mesh_context *context, uint64_t timeout, struct mesh_error *error)
{
    struct mesh_monitor *monitor = context->monitor;
    monitor->context = context;
    monitor->timeout = timeout;
    pthread_mutex_init(&monitor->lock, NULL);
    mesh_list_init(&monitor->arrivals);
    mesh_list_init(&monitor->links);
    mesh_lease_owner_init(&monitor->lease_owner, timeout);
    if (!mesh_poller_open(&monitor->poller, &context->monitor_doorbell, error))
        return false;
    if (mesh_thread_start(&monitor->thread, "mesh-monitor", thread_main, monitor, error))
        return true;
    mesh_fd_close(&context->monitor_doorbell);
    mesh_fd_close(&monitor->poller);
    return false;
}

void mesh_monitor_stop(struct mesh_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->is_stopping = true;
    mesh_context_wake_monitor(monitor->context);
    pthread_mutex_unlock(&monitor->lock);
    pthread_join(monitor->thread, NULL);

    pthread_mutex_lock(&monitor->context->doorbell_lock);
    mesh_fd_close(&monitor->context->monitor_doorbell);
    pthread_mutex_unlock(&monitor->context->doorbell_lock);
    mesh_fd_close(&monitor->poller);
}

static bool add_link(struct mesh_monitor *monitor, struct mesh_link *link, struct mesh_error *error)
{
    link->heard_at = mesh_now();
    link->next_heartbeat = link->heard_at + link->heartbeat_period;
    pthread_mutex_lock(&monitor->lock);
    bool added = monitor->is_stopping
                     ? mesh_fail(error, MESH_OTHER, "the agent has been shut down")
                     : mesh_control_watch(&link->control, monitor->poller, link, error);
    if (added) {
        mesh_list_append(&monitor->arrivals, &mesh_link_ref(link)->monitor_node);
        mesh_context_wake_monitor(monitor->context);
    }
    pthread_mutex_unlock(&monitor->lock);
    return added;
}

bool mesh_monitor_start_link(struct mesh_link *link, int control_fd, struct mesh_tls *tls,
                             uint64_t heartbeat_period, struct mesh_error *error)
{
    struct mesh_peer *peer = link->peer;
    mesh_fd_own(control_fd);
    pthread_mutex_lock(&link->lifecycle);
    pthread_mutex_lock(&peer->lock);
    bool ok = !link->is_started && !atomic_load(&link->failed) && !peer->newest_link;
    if (ok) {
        peer->newest_link = link;
        link->is_started = true;
        link->control.fd = control_fd;
        link->control.tls = tls;
        link->heartbeat_period = heartbeat_period;
    }
    pthread_mutex_unlock(&peer->lock);
    if (!ok) {
        mesh_fd_close(&control_fd);
        mesh_tls_free(tls);
        mesh_fail(error, MESH_PEER_UNAVAILABLE, "the link to peer '%s' was closed during set-up",
                  peer->alias);
    }
    if (ok)
        mesh_heartbeat_start(link);
    for (unsigned i = 0; ok && i < link->lane_count; i++)
        ok = mesh_lane_start(link->lanes[i], error);
    ok = ok && add_link(peer->context->monitor, link, error);
    pthread_mutex_unlock(&link->lifecycle);
    return ok;
}
