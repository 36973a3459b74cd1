#include "progress/thread.h"

#include <sys/epoll.h>

#include "base/fork.h"

/* A borrowed pollable that its caller does not touch for a whole period is reclaimed. */
#define RECLAIM_PERIOD (2 * MESH_MILLISECOND)
/* With no core to spare, each check for unused pollables stalls a few calls, which sets a small
 * read's 99th percentile. So the period doubles, up to this many times, while only express
 * pollables are borrowed and all are in use. */
#define MOST_DOUBLINGS 3
/* While some pollables are active, the descriptors of the others are checked this often. */
#define POLL_PERIOD (10 * MESH_MICROSECOND)
enum { MAX_LINGERING = 4, EVENT_BATCH = 64 };

void mesh_pollable_init(struct mesh_pollable *pollable)
{
    mesh_list_init(&pollable->wake_node);
    mesh_list_init(&pollable->active_node);
    mesh_list_init(&pollable->borrowed_node);
}

void mesh_progress_init(struct mesh_progress_thread *thread, bool polls_busily)
{
    thread->polls_busily = polls_busily;
    thread->poller = thread->doorbell = -1;
    pthread_mutex_init(&thread->lock, NULL);
    mesh_list_init(&thread->wake_list);
    mesh_list_init(&thread->active);
    mesh_list_init(&thread->borrowed_list);
}

/* Needs the lock, which keeps the doorbell open. */
static void ring_doorbell(struct mesh_progress_thread *thread)
{
    atomic_store(&thread->has_wakeups, true);
    if (atomic_exchange(&thread->is_asleep, false))
        mesh_doorbell_ring(thread->doorbell);
}

static void add_to_wake_list(struct mesh_pollable *pollable, bool retire)
{
    struct mesh_progress_thread *thread = pollable->thread;
    if (!thread)
        return;
    pthread_mutex_lock(&thread->lock);
    if (thread->is_running && !pollable->retired) {
        if (retire)
            pollable->ops->retain(pollable);
        if (!mesh_list_is_linked(&pollable->wake_node))
            mesh_list_append(&thread->wake_list, &pollable->wake_node);
        ring_doorbell(thread);
    }
    pollable->retired |= retire;
    pthread_mutex_unlock(&thread->lock);
}

void mesh_progress_notify(struct mesh_pollable *pollable)
{
    add_to_wake_list(pollable, false);
}

void mesh_progress_retire(struct mesh_pollable *pollable)
{
    add_to_wake_list(pollable, true);
}

static void activate(struct mesh_progress_thread *thread, struct mesh_pollable *pollable)
{
    if (!mesh_list_is_linked(&pollable->active_node))
        mesh_list_append(&thread->active, &pollable->active_node);
}

/* Returns false when the thread should end. */
static bool take_wake_list(struct mesh_progress_thread *thread)
{
    pthread_mutex_lock(&thread->lock);
    atomic_store(&thread->has_wakeups, false);
    while (!mesh_list_is_empty(&thread->wake_list)) {
        struct mesh_pollable *pollable =
            MESH_OWNER(thread->wake_list.next, struct mesh_pollable, wake_node);
        mesh_list_remove(&pollable->wake_node);
        if (!pollable->retired) {
            activate(thread, pollable);
            continue;
        }
        mesh_list_remove(&pollable->active_node);
        mesh_list_remove(&pollable->borrowed_node);
        pthread_mutex_unlock(&thread->lock);
        pollable->ops->release(pollable);
        pthread_mutex_lock(&thread->lock);
    }
    bool carry_on = thread->is_running = !thread->is_stopping;
    pthread_mutex_unlock(&thread->lock);
    return carry_on;
}

static void end_spin(struct mesh_progress_thread *thread, bool paid_off)
{
    if (thread->is_spinning)
        mesh_spin_end(&thread->spin, paid_off);
    thread->is_spinning = false;
}

static bool wants_to_linger(struct mesh_pollable *pollable, uint64_t now)
{
    if (atomic_load_explicit(&pollable->busy, memory_order_relaxed))
        return now - pollable->moved_at < MESH_SPIN_TIME_BULK;
    return pollable->lingers && now - pollable->moved_at < MESH_SPIN_TIME;
}

/* Gives each active pollable a turn, and returns whether any did work. */
static bool progress_active(struct mesh_progress_thread *thread)
{
    bool any_moved = false;
    MESH_LIST_EACH(struct mesh_pollable, pollable, &thread->active, active_node)
    {
        if (atomic_load(&pollable->borrowed)) {
            mesh_list_remove(&pollable->active_node);
            if (!mesh_list_is_linked(&pollable->borrowed_node)) {
                mesh_list_append(&thread->borrowed_list, &pollable->borrowed_node);
                thread->next_reclaim = MESH_MIN(thread->next_reclaim, mesh_now() + RECLAIM_PERIOD);
            }
        } else if (pollable->ops->progress(pollable, false)) {
            /* deactivate_idle fills in the time, so that the clock is read only once. */
            pollable->moved_at = MESH_NEVER;
            any_moved = true;
        }
    }
    return any_moved;
}

/* Arms and deactivates the idle pollables, except for a few that may be polled a little longer. */
static void deactivate_idle(struct mesh_progress_thread *thread, bool any_moved, uint64_t now)
{
    unsigned lingering = 0;
    bool refused = false;
    MESH_LIST_EACH(struct mesh_pollable, pollable, &thread->active, active_node)
    {
        if (pollable->moved_at == MESH_NEVER) {
            pollable->moved_at = now;
            thread->served_at = pollable->lingers ? now : thread->served_at;
            continue;
        }
        if (thread->polls_busily && pollable->moved_at && pollable->moved_at == thread->served_at)
            continue;
        if (!refused && lingering < MAX_LINGERING && wants_to_linger(pollable, now)) {
            if (!any_moved && !thread->is_spinning) {
                thread->is_spinning = mesh_spin_begin(&thread->spin);
                refused = !thread->is_spinning;
            }
            lingering++;
            if (!refused)
                continue;
        }
        if (pollable->needs_arming && pollable->ops->progress(pollable, true))
            pollable->moved_at = MESH_NEVER;
        else
            mesh_list_remove(&pollable->active_node);
    }
}

static void reclaim_unused(struct mesh_progress_thread *thread, uint64_t now)
{
    bool is_steady = !mesh_list_is_empty(&thread->borrowed_list);
    MESH_LIST_EACH(struct mesh_pollable, pollable, &thread->borrowed_list, borrowed_node)
    {
        bool is_in_use =
            atomic_exchange(&pollable->touched, false) && atomic_load(&pollable->borrowed);
        is_steady &=
            !atomic_exchange(&pollable->holds_work, false) && is_in_use && pollable->is_express;
        if (!is_in_use) {
            mesh_list_remove(&pollable->borrowed_node);
            pollable->ops->reclaim(pollable);
        }
    }
    thread->doublings = is_steady ? MESH_MIN(thread->doublings + 1, MOST_DOUBLINGS) : 0;
    thread->next_reclaim = now + (RECLAIM_PERIOD << thread->doublings);
}

static void poll_descriptors(struct mesh_progress_thread *thread, int timeout)
{
    struct epoll_event events[EVENT_BATCH];
    int count = epoll_wait(thread->poller, events, EVENT_BATCH, timeout);
    for (int i = 0; i < count; i++)
        if (events[i].data.ptr)
            activate(thread, events[i].data.ptr);
}

static void sleep_until_work(struct mesh_progress_thread *thread, uint64_t now)
{
    end_spin(thread, false);
    atomic_store(&thread->is_asleep, true);
    if (!atomic_load(&thread->has_wakeups))
        poll_descriptors(thread, mesh_poller_timeout(now, mesh_list_is_empty(&thread->borrowed_list)
                                                              ? MESH_NEVER
                                                              : thread->next_reclaim));
    atomic_store(&thread->is_asleep, false);
}

static void *thread_main(void *argument)
{
    struct mesh_progress_thread *thread = argument;
    while (!atomic_load(&thread->has_wakeups) || take_wake_list(thread)) {
        bool moved = progress_active(thread);
        uint64_t now = mesh_now();
        if (moved)
            end_spin(thread, true);
        deactivate_idle(thread, moved, now);
        if (now >= thread->next_reclaim)
            reclaim_unused(thread, now);
        if (mesh_list_is_empty(&thread->active)) {
            sleep_until_work(thread, now);
        } else if (now - thread->polled_at > POLL_PERIOD) {
            poll_descriptors(thread, 0);
            thread->polled_at = now;
        } else if (!moved) {
            mesh_spin_pause();
        }
    }
    end_spin(thread, false);
    return NULL;
}

bool mesh_progress_start(struct mesh_progress_thread *thread, struct mesh_error *error)
{
    pthread_mutex_lock(&thread->lock);
    if (thread->is_stopping)
        mesh_fail(error, MESH_OTHER, "the agent has been shut down");
    else if (!thread->is_running &&
             (thread->poller >= 0 || mesh_poller_open(&thread->poller, &thread->doorbell, error)))
        thread->is_running =
            mesh_thread_start(&thread->handle, "mesh-progress", thread_main, thread, error);
    bool is_running = thread->is_running && !thread->is_stopping;
    pthread_mutex_unlock(&thread->lock);
    return is_running;
}

void mesh_progress_stop(struct mesh_progress_thread *thread)
{
    pthread_mutex_lock(&thread->lock);
    bool must_join = thread->is_running && !thread->is_stopping;
    thread->is_stopping = true;
    if (must_join)
        ring_doorbell(thread);
    pthread_mutex_unlock(&thread->lock);
    if (must_join)
        pthread_join(thread->handle, NULL);
    mesh_fd_close(&thread->doorbell);
    mesh_fd_close(&thread->poller);
}
