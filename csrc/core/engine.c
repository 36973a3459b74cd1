#include "core/engine.h"

#include <stdlib.h>

struct mr_engine *mr_engine_start(unsigned loop_count, uint64_t timeout, struct mr_error *error)
{
    struct mr_engine *engine = mr_alloc_zeroed(sizeof *engine);
    atomic_init(&engine->refs, 1);
    engine->fork_depth = mr_fork_depth;
    pthread_mutex_init(&engine->regions.lock, NULL);
    mr_inbox_init(&engine->inbox);
    pthread_mutex_init(&engine->deadlines.lock, NULL);
    engine->deadlines.wakes_at = MR_NEVER;
    mr_deliveries_init(&engine->deliveries);
    engine->loop_count = MR_MIN(MR_MAX(loop_count, 1), MR_MAX_LOOPS);
    for (unsigned i = 0; i < engine->loop_count; i++)
        mr_loop_init(&engine->loops[i]);
    if (mr_events_init(&engine->events, error) &&
        mr_monitor_start(&engine->monitor, timeout, error))
        return engine;
    mr_engine_unref(engine);
    return NULL;
}

void mr_engine_stop(struct mr_engine *engine)
{
    if (atomic_exchange(&engine->is_stopped, true))
        return;
    mr_monitor_stop(&engine->monitor);
    for (unsigned i = 0; i < engine->loop_count; i++)
        mr_loop_stop(&engine->loops[i]);
    struct mr_error error;
    mr_fail(&error, MR_OTHER, "the agent has been shut down");
    mr_inbox_end(&engine->inbox, &error);
}

void mr_engine_unref(struct mr_engine *engine)
{
    if (atomic_fetch_sub(&engine->refs, 1) != 1)
        return;
    mr_events_close(&engine->events);
    mr_map_clear(&engine->regions.by_id);
    free(engine->regions.by_address);
    mr_map_clear(&engine->inbox.trays_by_hash);
    free(engine->inbox.ended);
    free(engine->deadlines.heap);
    mr_deliveries_free(&engine->deliveries);
    free(engine);
}
