#include "engine/engine.h"

#include <stdlib.h>

#include "engine/inbox.h"
#include "engine/join.h"
#include "engine/monitor.h"

struct engine {
    struct mesh_context context;
    struct mesh_inbox inbox;
    struct mesh_monitor monitor;
};

static void destroy(struct mesh_context *context)
{
    mesh_events_close(&context->events);
    mesh_map_clear(&context->regions.by_id);
    free(context->regions.by_address);
    mesh_inbox_free(context->inbox);
    free(context->deadlines.heap);
    mesh_leases_end_all(&context->leases);
    mesh_list_free_all(&context->deliveries.losses);
    free(MESH_OWNER(context, struct engine, context));
}

struct mesh_context *mesh_engine_start(unsigned thread_count, uint64_t timeout, bool polls_busily,
                                       struct mesh_error *error)
{
    struct engine *engine = mesh_alloc_zeroed(sizeof *engine);
    struct mesh_context *context = &engine->context;
    context->inbox = &engine->inbox;
    context->monitor = &engine->monitor;
    context->destroy = destroy;
    atomic_init(&context->refs, 1);
    context->fork_depth = mesh_fork_depth;
    pthread_mutex_init(&context->regions.lock, NULL);
    pthread_mutex_init(&context->doorbell_lock, NULL);
    mesh_inbox_init(context->inbox);
    pthread_mutex_init(&context->deadlines.lock, NULL);
    context->deadlines.wakes_at = MESH_NEVER;
    mesh_deliveries_init(&context->deliveries);
    pthread_mutex_init(&context->dialogue.lock, NULL);
    mesh_leases_init(&context->leases);
    pthread_mutex_init(&context->pinnings.lock, NULL);
    mesh_list_init(&context->pinnings.all);
    mesh_join_queue_init(&context->join_queue);
    pthread_mutex_init(&context->join_lock, NULL);
    context->thread_count = MESH_MIN(MESH_MAX(thread_count, 1), MESH_MAX_PROGRESS_THREADS);
    context->polls_busily = polls_busily;
    for (unsigned i = 0; i < context->thread_count; i++)
        mesh_progress_init(&context->threads[i], polls_busily);
    if (mesh_events_init(&context->events, error) && mesh_monitor_start(context, timeout, error))
        return context;
    destroy(context);
    return NULL;
}

void mesh_engine_stop(struct mesh_context *context)
{
    if (atomic_exchange(&context->is_stopped, true))
        return;
    mesh_leases_end_all(&context->leases);
    mesh_monitor_stop(context->monitor);
    for (unsigned i = 0; i < context->thread_count; i++)
        mesh_progress_stop(&context->threads[i]);
    struct mesh_error error;
    mesh_fail(&error, MESH_OTHER, "the agent has been shut down");
    mesh_inbox_end(context->inbox, &error);
    mesh_joins_advance(context);
}
