#include "engine/engine.h"

#include <stdlib.h>

struct mesh_engine *mesh_engine_start(unsigned loop_count, uint64_t timeout,
                                      struct mesh_error *error)
{
    struct mesh_engine *engine = mesh_alloc_zeroed(sizeof *engine);
    atomic_init(&engine->refs, 1);
    engine->fork_depth = mesh_fork_depth;
    pthread_mutex_init(&engine->regions.lock, NULL);
    mesh_inbox_init(&engine->inbox);
    pthread_mutex_init(&engine->deadlines.lock, NULL);
    engine->deadlines.wakes_at = MESH_NEVER;
    mesh_deliveries_init(&engine->deliveries);
    engine->loop_count = MESH_MIN(MESH_MAX(loop_count, 1), MESH_MAX_LOOPS);
    for (unsigned i = 0; i < engine->loop_count; i++)
        mesh_loop_init(&engine->loops[i]);
    if (mesh_events_init(&engine->events, error) &&
        mesh_monitor_start(&engine->monitor, timeout, error))
        return engine;
    mesh_engine_unref(engine);
    return NULL;
}

void mesh_engine_stop(struct mesh_engine *engine)
{
    if (atomic_exchange(&engine->is_stopped, true))
        return;
    mesh_monitor_stop(&engine->monitor);
    for (unsigned i = 0; i < engine->loop_count; i++)
        mesh_loop_stop(&engine->loops[i]);
    struct mesh_error error;
    mesh_fail(&error, MESH_OTHER, "the agent has been shut down");
    mesh_inbox_end(&engine->inbox, &error);
}

void mesh_engine_unref(struct mesh_engine *engine)
{
    if (atomic_fetch_sub(&engine->refs, 1) != 1)
        return;
    mesh_events_close(&engine->events);
    mesh_map_clear(&engine->regions.by_id);
    free(engine->regions.by_address);
    mesh_map_clear(&engine->inbox.trays_by_hash);
    free(engine->inbox.ended);
    free(engine->deadlines.heap);
    mesh_deliveries_free(&engine->deliveries);
    free(engine);
}
