/* A progress thread makes progress on the pollables that have work, polls for a moment, and then
 * sleeps on their descriptors. It knows nothing of links or peers. */
#pragma once

#include "base/list.h"
#include "progress/spin.h"

struct mesh_pollable;

struct mesh_pollable_ops {
    /* Does a bounded amount of work, and returns false if there was none. With `arm_first`, it
     * first makes its descriptor signal the next work. */
    bool (*progress)(struct mesh_pollable *pollable, bool arm_first);
    /* Takes it back from the caller that has borrowed it. */
    void (*reclaim)(struct mesh_pollable *pollable);
    /* These two keep its memory alive between mesh_progress_retire and the thread's last look. */
    void (*retain)(struct mesh_pollable *pollable);
    void (*release)(struct mesh_pollable *pollable);
};

/* Something that a progress thread polls. Every lane embeds one. Its owner adds its descriptor, if
 * it has one, to the thread's `poller`, with the pollable as the tag. */
struct mesh_pollable {
    /* These are constant. */
    const struct mesh_pollable_ops *ops;
    struct mesh_progress_thread *thread; /* null if only callers drive it */
    bool needs_arming;                   /* It must be armed before the thread sleeps. */
    bool lingers;    /* New work tends to follow closely, so the thread polls a little longer. */
    bool is_express; /* It carries only small transfers. */

    atomic_bool busy;       /* It is in the middle of work that needs the other end. */
    atomic_bool borrowed;   /* A waiting caller drives it, so the thread leaves it alone. */
    atomic_bool touched;    /* That caller has driven it since the thread last looked. */
    atomic_bool holds_work; /* Since then, it may have held work back for that caller's wait. */

    /* The thread's lock guards these two. */
    struct mesh_list wake_node;
    bool retired;

    /* Only the progress thread uses these. */
    struct mesh_list active_node, borrowed_node;
    uint64_t moved_at;
};

struct mesh_progress_thread {
    int poller, doorbell;
    bool polls_busily; /* Once it has served a peer, it polls for the next request for good. */
    pthread_t handle;

    pthread_mutex_t lock;
    bool is_running, is_stopping;
    struct mesh_list wake_list; /* the pollables that the thread has been asked to look at */
    atomic_bool has_wakeups, is_asleep;

    /* Only the thread itself uses these. */
    struct mesh_list active, borrowed_list;
    struct mesh_spin spin;
    bool is_spinning;
    uint64_t polled_at, next_reclaim;
    uint64_t served_at; /* when a pollable that lingers last did work */
    unsigned doublings; /* how often the reclaim period has been doubled */
};

void mesh_pollable_init(struct mesh_pollable *pollable);

void mesh_progress_init(struct mesh_progress_thread *thread, bool polls_busily);
/* Starts the thread, unless it is running already. */
bool mesh_progress_start(struct mesh_progress_thread *thread, struct mesh_error *error);
/* Every pollable of the thread must have been retired. */
void mesh_progress_stop(struct mesh_progress_thread *thread);

/* Makes the thread look at the pollable soon. Any thread may call this and the next, and both
 * ignore a pollable without a thread. */
void mesh_progress_notify(struct mesh_pollable *pollable);
/* Makes the thread forget a pollable that has been closed. The thread retains it until then. */
void mesh_progress_retire(struct mesh_pollable *pollable);
