#include "progress/thread.h"

#include <sys/epoll.h>

#include "base/fork.h"
#include "link/link.h"
#include "link/peer.h"

/* A borrowed lane that nobody touches for a whole period is taken back. */
#define AUDIT_PERIOD (2 * MESH_MILLISECOND)
/* With no core to spare, each audit stalls a few calls, which is a small read's 99th percentile.
 * So the period doubles, this often, while only lanes for small transfers are kept busy. */
#define MOST_DOUBLINGS 3
/* While some lanes are hot, the others are checked this often. */
#define POLL_PERIOD (10 * MESH_MICROSECOND)
enum { MAX_LINGERING = 4, EVENT_BATCH = 64 };

void mesh_loop_init(struct mesh_loop *loop)
{
    loop->poller = loop->doorbell = -1;
    pthread_mutex_init(&loop->lock, NULL);
    mesh_list_init(&loop->mail);
    mesh_list_init(&loop->active);
    mesh_list_init(&loop->lent);
}

/* Needs the lock, which keeps the bell open. */
static void ring(struct mesh_loop *loop)
{
    atomic_store(&loop->has_mail, true);
    if (atomic_exchange(&loop->is_asleep, false))
        mesh_doorbell_ring(loop->doorbell);
}

static void send_mail(struct mesh_lane *lane, bool retire)
{
    struct mesh_loop *loop = lane->loop;
    pthread_mutex_lock(&loop->lock);
    if (loop->is_running && !lane->retired) {
        if (retire)
            mesh_link_ref(lane->link);
        if (!mesh_list_is_linked(&lane->mail_node))
            mesh_list_append(&loop->mail, &lane->mail_node);
        ring(loop);
    }
    lane->retired |= retire;
    pthread_mutex_unlock(&loop->lock);
}

void mesh_loop_notify(struct mesh_lane *lane)
{
    send_mail(lane, false);
}

void mesh_loop_retire(struct mesh_lane *lane)
{
    send_mail(lane, true);
}

static void activate(struct mesh_loop *loop, struct mesh_lane *lane)
{
    if (!mesh_list_is_linked(&lane->active_node))
        mesh_list_append(&loop->active, &lane->active_node);
}

/* Returns false when the thread should end. */
static bool read_mail(struct mesh_loop *loop)
{
    pthread_mutex_lock(&loop->lock);
    atomic_store(&loop->has_mail, false);
    while (!mesh_list_is_empty(&loop->mail)) {
        struct mesh_lane *lane = MESH_OWNER(loop->mail.next, struct mesh_lane, mail_node);
        mesh_list_remove(&lane->mail_node);
        if (!lane->retired) {
            activate(loop, lane);
            continue;
        }
        mesh_list_remove(&lane->active_node);
        mesh_list_remove(&lane->lent_node);
        pthread_mutex_unlock(&loop->lock);
        mesh_link_unref(lane->link);
        pthread_mutex_lock(&loop->lock);
    }
    bool carry_on = loop->is_running = !loop->is_stopping;
    pthread_mutex_unlock(&loop->lock);
    return carry_on;
}

static void end_spin(struct mesh_loop *loop, bool paid_off)
{
    if (loop->is_spinning)
        mesh_spin_end(&loop->spin, paid_off);
    loop->is_spinning = false;
}

static bool wants_to_linger(struct mesh_lane *lane, uint64_t now)
{
    if (atomic_load_explicit(&lane->busy, memory_order_relaxed))
        return now - lane->moved_at < MESH_SPIN_TIME_BULK;
    return lane->lingers && now - lane->moved_at < MESH_SPIN_TIME;
}

/* Gives each active lane a turn. */
static bool pump_active(struct mesh_loop *loop)
{
    bool any_moved = false;
    MESH_LIST_EACH(struct mesh_lane, lane, &loop->active, active_node)
    {
        if (atomic_load(&lane->borrowed)) {
            mesh_list_remove(&lane->active_node);
            if (!mesh_list_is_linked(&lane->lent_node)) {
                mesh_list_append(&loop->lent, &lane->lent_node);
                loop->next_audit = MESH_MIN(loop->next_audit, mesh_now() + AUDIT_PERIOD);
            }
        } else if (mesh_lane_pump(lane, false)) {
            lane->moved_at = MESH_NEVER; /* stamped by the next sift, to read the clock once */
            any_moved = true;
        }
    }
    return any_moved;
}

/* Puts idle lanes to rest, but for a few that may be polled a little longer. */
static void sift_active(struct mesh_loop *loop, bool any_moved, uint64_t now)
{
    unsigned lingering = 0;
    bool refused = false;
    MESH_LIST_EACH(struct mesh_lane, lane, &loop->active, active_node)
    {
        if (lane->moved_at == MESH_NEVER) {
            lane->moved_at = now;
            continue;
        }
        if (!refused && lingering < MAX_LINGERING && wants_to_linger(lane, now)) {
            if (!any_moved && !loop->is_spinning) {
                loop->is_spinning = mesh_spin_begin(&loop->spin);
                refused = !loop->is_spinning;
            }
            lingering++;
            if (!refused)
                continue;
        }
        if (lane->ops->arm && mesh_lane_pump(lane, true))
            lane->moved_at = now;
        else
            mesh_list_remove(&lane->active_node);
    }
}

static void audit_lent(struct mesh_loop *loop, uint64_t now)
{
    bool is_steady = !mesh_list_is_empty(&loop->lent);
    MESH_LIST_EACH(struct mesh_lane, lane, &loop->lent, lent_node)
    {
        bool is_in_use = atomic_exchange(&lane->touched, false) && atomic_load(&lane->borrowed);
        is_steady &= is_in_use && lane->queues == 1u << MESH_QUEUE_EXPRESS;
        if (!is_in_use) {
            mesh_list_remove(&lane->lent_node);
            mesh_lane_hand_back(lane);
        }
    }
    loop->doublings = is_steady ? MESH_MIN(loop->doublings + 1, MOST_DOUBLINGS) : 0;
    loop->next_audit = now + (AUDIT_PERIOD << loop->doublings);
}

static void poll_lanes(struct mesh_loop *loop, int timeout)
{
    struct epoll_event events[EVENT_BATCH];
    int count = epoll_wait(loop->poller, events, EVENT_BATCH, timeout);
    for (int i = 0; i < count; i++)
        if (events[i].data.ptr)
            activate(loop, events[i].data.ptr);
}

static void sleep_until_work(struct mesh_loop *loop, uint64_t now)
{
    end_spin(loop, false);
    atomic_store(&loop->is_asleep, true);
    if (!atomic_load(&loop->has_mail))
        poll_lanes(loop, mesh_poller_timeout(
                             now, mesh_list_is_empty(&loop->lent) ? MESH_NEVER : loop->next_audit));
    atomic_store(&loop->is_asleep, false);
}

static void *run(void *argument)
{
    struct mesh_loop *loop = argument;
    while (!atomic_load(&loop->has_mail) || read_mail(loop)) {
        bool moved = pump_active(loop);
        uint64_t now = mesh_now();
        if (moved)
            end_spin(loop, true);
        sift_active(loop, moved, now);
        if (now >= loop->next_audit)
            audit_lent(loop, now);
        if (mesh_list_is_empty(&loop->active)) {
            sleep_until_work(loop, now);
        } else if (now - loop->polled_at > POLL_PERIOD) {
            poll_lanes(loop, 0);
            loop->polled_at = now;
        } else if (!moved) {
            mesh_spin_pause();
        }
    }
    end_spin(loop, false);
    return NULL;
}

bool mesh_loop_start(struct mesh_loop *loop, struct mesh_error *error)
{
    pthread_mutex_lock(&loop->lock);
    if (loop->is_stopping)
        mesh_fail(error, MESH_OTHER, "the agent has been shut down");
    else if (!loop->is_running &&
             (loop->poller >= 0 || mesh_poller_open(&loop->poller, &loop->doorbell, error)))
        loop->is_running = mesh_thread_start(&loop->thread, "mesh-progress", run, loop, error);
    bool is_running = loop->is_running && !loop->is_stopping;
    pthread_mutex_unlock(&loop->lock);
    return is_running;
}

void mesh_loop_stop(struct mesh_loop *loop)
{
    pthread_mutex_lock(&loop->lock);
    bool must_join = loop->is_running && !loop->is_stopping;
    loop->is_stopping = true;
    if (must_join)
        ring(loop);
    pthread_mutex_unlock(&loop->lock);
    if (must_join)
        pthread_join(loop->thread, NULL);
    mesh_fd_close(&loop->doorbell);
    mesh_fd_close(&loop->poller);
}
