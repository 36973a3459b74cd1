#include "core/monitor.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/fork.h"
#include "core/engine.h"
#include "core/link.h"
#include "core/outbox.h"
#include "core/peer.h"

enum {
    EVENT_BATCH = 64,
    FRAMES_PER_TURN = 256,
    MAX_GOODBYE = 400,
    MAX_UNREAD_MESSAGES = 256 * MR_MIB
};
enum { MAX_LAST_FRAMES = MR_LETTER_KINDS * MR_LETTER_WINDOW / MR_LETTER_OVERHEAD };

static void obey(struct mr_link *link, const struct mr_frame *frame)
{
    struct mr_events *events = &link->peer->engine->events;
    uint64_t region;
    struct mr_credit credit;
    struct mr_heartbeat heartbeat;
    switch (frame->type) {
    case MR_FRAME_HEARTBEAT:
        if (frame->length != sizeof heartbeat)
            break;
        memcpy(&heartbeat, frame->body, sizeof heartbeat);
        mr_heartbeat_receive(link, heartbeat);
        return;
    case MR_FRAME_GOODBYE:
        mr_link_fail(link, "%.*s", (int)MR_MIN(frame->length, MAX_GOODBYE), frame->body);
        return;
    case MR_FRAME_MESSAGE:
        if (atomic_load(&events->payload_bytes) > MAX_UNREAD_MESSAGES)
            break;
        mr_events_post(events, MR_EVENT_MESSAGE, link->id, 0, frame->body, frame->length);
        return;
    case MR_FRAME_LETTER:
        if (!mr_inbox_deliver(link, frame->body, frame->length))
            break;
        return;
    case MR_FRAME_ARRIVED:
        if (!mr_outbox_note_answer(link, frame))
            break;
        return;
    case MR_FRAME_CREDIT:
        if (frame->length != sizeof credit)
            break;
        memcpy(&credit, frame->body, sizeof credit);
        if (!mr_outbox_add_credit(link, credit))
            break;
        return;
    case MR_FRAME_REVOKE:
    case MR_FRAME_RELEASED:
        if (frame->length != sizeof region)
            break;
        memcpy(&region, frame->body, sizeof region);
        if (frame->type == MR_FRAME_REVOKE)
            mr_remote_revoke(link, region);
        else
            mr_events_post(events, MR_EVENT_RELEASED, link->id, region, NULL, 0);
        return;
    }
    mr_link_fail(link, "it sent a control frame that cannot be taken (type %u, %u bytes)",
                 frame->type, frame->length);
}

/* The poller reports edges, and adding a socket again makes a new one. */
static void come_back_later(struct mr_monitor *monitor, struct mr_link *link)
{
    struct mr_error error;
    mr_poller_remove(monitor->poller, link->control.fd);
    if (!mr_poller_add(monitor->poller, link->control.fd, true, link, &error))
        mr_link_fail(link, "%s", error.message);
}

static void serve(struct mr_monitor *monitor, struct mr_link *link)
{
    struct mr_frame frame;
    int code = 0, served = 0;
    while (!atomic_load(&link->failed) && !(code = mr_control_receive(&link->control, &frame))) {
        link->heard_at = mr_now();
        obey(link, &frame);
        if (++served == FRAMES_PER_TURN) {
            come_back_later(monitor, link);
            code = EAGAIN;
            break;
        }
    }
    if (code == EAGAIN)
        code = mr_control_flush(&link->control);
    if (code == ECONNRESET || code == EPIPE)
        mr_link_fail(link, "it closed the connection; its process has probably exited");
    else if (code)
        mr_link_fail(link, "the control socket failed: %s", strerror(code));
}

static bool has_stalled(struct mr_lane *lane, uint64_t now, uint64_t timeout)
{
    uint64_t turns = atomic_load_explicit(&lane->turns_moved, memory_order_relaxed);
    if (!atomic_load_explicit(&lane->busy, memory_order_relaxed))
        lane->stalled_since = 0;
    else if (turns != lane->turns_seen || !lane->stalled_since)
        lane->stalled_since = now;
    lane->turns_seen = turns;
    return lane->stalled_since && now - lane->stalled_since >= timeout;
}

static void check_pulse(struct mr_monitor *monitor, struct mr_link *link, uint64_t now)
{
    double seconds = (double)monitor->timeout / MR_SECOND;
    /* If this process was the frozen one, the silence proves nothing about the peer. */
    if (now - link->next_heartbeat > link->heartbeat_period) {
        link->heard_at = now;
        for (unsigned i = 0; i < link->lane_count; i++)
            link->lanes[i]->stalled_since = 0;
    }
    /* Links with the same period beat together, in one wake-up. */
    link->next_heartbeat = (now / link->heartbeat_period + 1) * link->heartbeat_period;
    mr_heartbeat_send(link);

    if (now - link->heard_at >= monitor->timeout + link->heartbeat_period)
        mr_link_fail(link, "it was silent for %g s; it is frozen, or the network is down", seconds);
    for (unsigned i = 0; i < link->lane_count; i++)
        if (has_stalled(link->lanes[i], now, monitor->timeout))
            mr_link_fail(link, "a transfer made no progress for %g s", seconds);
}

/* A peer that takes a letter and exits at once may break a lane before its answer has been read. */
static void read_last_answers(struct mr_link *link)
{
    struct mr_frame frame;
    for (int i = 0; i < MAX_LAST_FRAMES && !mr_control_receive(&link->control, &frame); i++)
        if (frame.type == MR_FRAME_ARRIVED)
            mr_outbox_note_answer(link, &frame);
}

static void reap(struct mr_monitor *monitor, struct mr_link *link)
{
    read_last_answers(link);
    mr_link_close(link);
    mr_poller_remove(monitor->poller, link->control.fd);
    mr_control_close(&link->control);
    mr_list_remove(&link->monitor_node);
    mr_link_unref(link);
}

/* Returns whether the monitor is to stop. */
static bool take_arrivals(struct mr_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    MR_LIST_EACH (struct mr_link, link, &monitor->arrivals, monitor_node) {
        mr_list_remove(&link->monitor_node);
        mr_list_append(&monitor->links, &link->monitor_node);
    }
    bool is_stopping = monitor->is_stopping;
    pthread_mutex_unlock(&monitor->lock);
    return is_stopping;
}

static void *run(void *argument)
{
    struct mr_monitor *monitor = argument;
    uint64_t next_check = MR_NEVER;
    for (bool is_stopping = false; !is_stopping;) {
        struct epoll_event events[EVENT_BATCH];
        int count = epoll_wait(monitor->poller, events, EVENT_BATCH,
                               mr_poller_timeout(mr_now(), next_check));
        bool was_notified = false;
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                serve(monitor, events[i].data.ptr);
            else
                was_notified = true;
        }
        uint64_t now = mr_now();
        if (!was_notified && now < next_check)
            continue;

        is_stopping = take_arrivals(monitor);
        now = mr_now();
        next_check =
            mr_deadlines_expire(&MR_OWNER(monitor, struct mr_engine, monitor)->deadlines, now);
        MR_LIST_EACH (struct mr_link, link, &monitor->links, monitor_node) {
            if (is_stopping)
                mr_link_fail(link, "this agent was shut down");
            else if (now >= link->next_heartbeat)
                check_pulse(monitor, link, now);
            if (atomic_load(&link->failed))
                reap(monitor, link);
            else
                next_check = MR_MIN(next_check, link->next_heartbeat);
        }
    }
    return NULL;
}

bool mr_monitor_start(struct mr_monitor *monitor, uint64_t timeout, struct mr_error *error)
{
    monitor->timeout = timeout;
    pthread_mutex_init(&monitor->lock, NULL);
    mr_list_init(&monitor->arrivals);
    mr_list_init(&monitor->links);
    if (!mr_poller_open(&monitor->poller, &monitor->bell, error))
        return false;
    if (mr_thread_start(&monitor->thread, "mesh-monitor", run, monitor, error))
        return true;
    mr_fd_close(&monitor->bell);
    mr_fd_close(&monitor->poller);
    return false;
}

void mr_monitor_stop(struct mr_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    monitor->is_stopping = true;
    mr_bell_ring(monitor->bell);
    pthread_mutex_unlock(&monitor->lock);
    pthread_join(monitor->thread, NULL);

    pthread_mutex_lock(&monitor->lock);
    mr_fd_close(&monitor->bell);
    mr_fd_close(&monitor->poller);
    pthread_mutex_unlock(&monitor->lock);
}

bool mr_monitor_add(struct mr_monitor *monitor, struct mr_link *link, struct mr_error *error)
{
    link->heard_at = mr_now();
    link->next_heartbeat = link->heard_at + link->heartbeat_period;
    pthread_mutex_lock(&monitor->lock);
    bool added = monitor->is_stopping
                     ? mr_fail(error, MR_OTHER, "the agent has been shut down")
                     : mr_poller_add(monitor->poller, link->control.fd, true, link, error);
    if (added) {
        mr_list_append(&monitor->arrivals, &mr_link_ref(link)->monitor_node);
        mr_bell_ring(monitor->bell);
    }
    pthread_mutex_unlock(&monitor->lock);
    return added;
}

void mr_monitor_notify(struct mr_monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    if (monitor->bell >= 0)
        mr_bell_ring(monitor->bell);
    pthread_mutex_unlock(&monitor->lock);
}
