/* The state that all of one agent's peers, links and transfers share. engine/engine.h creates it,
 * and starts and stops the threads that work on it. */
#pragma once

#include "base/fork.h"
#include "link/deadlines.h"
#include "link/deliveries.h"
#include "link/dialogue.h"
#include "link/join_queue.h"
#include "link/leases.h"
#include "link/pinning.h"
#include "memory/region.h"
#include "progress/events.h"
#include "progress/thread.h"

enum { MESH_MAX_PROGRESS_THREADS = 16 };

struct mesh_context {
    atomic_uint refs;
    unsigned fork_depth;
    atomic_bool is_stopped;
    _Atomic uint64_t last_id; /* the latest id given to a peer or a link */
    struct mesh_regions regions;
    struct mesh_events events;
    struct mesh_deadlines deadlines;
    struct mesh_deliveries deliveries;
    struct mesh_dialogue dialogue;
    struct mesh_leases leases;
    struct mesh_pinnings pinnings;
    struct mesh_join_queue join_queue;
    bool polls_busily; /* Threads that wait or serve poll without sleeping. */
    unsigned thread_count;
    struct mesh_progress_thread threads[MESH_MAX_PROGRESS_THREADS]; /* started on first use */

    pthread_mutex_t doorbell_lock; /* a leaf lock, which keeps `monitor_doorbell` open */
    int monitor_doorbell;          /* -1 once the monitor has stopped */

    /* These belong to engine/. The code in link/ does not look inside them. */
    struct mesh_inbox *inbox;
    struct mesh_monitor *monitor;
    pthread_mutex_t join_lock;
    void (*destroy)(struct mesh_context *context);
};

static inline struct mesh_context *mesh_context_ref(struct mesh_context *context)
{
    atomic_fetch_add(&context->refs, 1);
    return context;
}

/* The last reference must be dropped after mesh_engine_stop. */
static inline void mesh_context_unref(struct mesh_context *context)
{
    if (atomic_fetch_sub(&context->refs, 1) == 1)
        context->destroy(context);
}

/* Makes the monitor thread look at every link and deadline. Any thread may call this. */
static inline void mesh_context_wake_monitor(struct mesh_context *context)
{
    pthread_mutex_lock(&context->doorbell_lock);
    if (context->monitor_doorbell >= 0)
        mesh_doorbell_ring(context->monitor_doorbell);
    pthread_mutex_unlock(&context->doorbell_lock);
}

/* Whether this process is a forked child of the one that made the context. If so, nothing in the
 * context may be used, locked or freed. */
static inline bool mesh_context_is_inherited(const struct mesh_context *context)
{
    return context->fork_depth != mesh_fork_depth;
}
