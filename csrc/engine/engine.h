/* The data plane of one agent: its regions, its threads, and its channel to the agent. */
#pragma once

#include "base/fork.h"
#include "engine/inbox.h"
#include "engine/monitor.h"
#include "link/deadlines.h"
#include "link/deliveries.h"
#include "memory/region.h"
#include "progress/events.h"
#include "progress/thread.h"

enum { MESH_MAX_LOOPS = 16 };

struct mesh_engine {
    atomic_uint refs;
    unsigned fork_depth;
    atomic_bool is_stopped;
    _Atomic uint64_t last_id; /* of peers and links */
    struct mesh_regions regions;
    struct mesh_events events;
    struct mesh_inbox inbox;
    struct mesh_deadlines deadlines;
    struct mesh_deliveries deliveries;
    struct mesh_monitor monitor;
    unsigned loop_count;
    struct mesh_loop loops[MESH_MAX_LOOPS]; /* each starts with its first lane */
};

struct mesh_engine *mesh_engine_start(unsigned loop_count, uint64_t timeout,
                                      struct mesh_error *error);
/* Closes all links and ends the threads. Pending events can still be taken. */
void mesh_engine_stop(struct mesh_engine *engine);
void mesh_engine_unref(struct mesh_engine *engine); /* the last one must come after the stop */

static inline struct mesh_engine *mesh_engine_ref(struct mesh_engine *engine)
{
    atomic_fetch_add(&engine->refs, 1);
    return engine;
}

/* In a forked child nothing of the engine may be used, locked or freed. */
static inline bool mesh_engine_is_inherited(const struct mesh_engine *engine)
{
    return engine->fork_depth != mesh_fork_depth;
}
