/* The data plane of one agent: its regions, its threads, and its channel to the agent. */
#pragma once

#include "base/fork.h"
#include "core/deadlines.h"
#include "core/deliveries.h"
#include "core/events.h"
#include "core/inbox.h"
#include "core/loop.h"
#include "core/monitor.h"
#include "core/region.h"

enum { MR_MAX_LOOPS = 16 };

struct mr_engine {
    atomic_uint refs;
    unsigned fork_depth;
    atomic_bool is_stopped;
    _Atomic uint64_t last_id; /* of peers and links */
    struct mr_regions regions;
    struct mr_events events;
    struct mr_inbox inbox;
    struct mr_deadlines deadlines;
    struct mr_deliveries deliveries;
    struct mr_monitor monitor;
    unsigned loop_count;
    struct mr_loop loops[MR_MAX_LOOPS]; /* each starts with its first lane */
};

struct mr_engine *mr_engine_start(unsigned loop_count, uint64_t timeout, struct mr_error *error);
/* Closes all links and ends the threads. Pending events can still be taken. */
void mr_engine_stop(struct mr_engine *engine);
void mr_engine_unref(struct mr_engine *engine); /* the last one must come after the stop */

static inline struct mr_engine *mr_engine_ref(struct mr_engine *engine)
{
    atomic_fetch_add(&engine->refs, 1);
    return engine;
}

/* In a forked child nothing of the engine may be used, locked or freed. */
static inline bool mr_engine_is_inherited(const struct mr_engine *engine)
{
    return engine->fork_depth != mr_fork_depth;
}
