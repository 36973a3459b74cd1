#include "progress/events.h"

#include <stdlib.h>
#include <string.h>

#include "base/fork.h"

bool mesh_events_init(struct mesh_events *events, struct mesh_error *error)
{
    pthread_mutex_init(&events->lock, NULL);
    mesh_list_init(&events->pending);
    events->doorbell = mesh_doorbell_open(error);
    return events->doorbell >= 0;
}

void mesh_events_close(struct mesh_events *events)
{
    pthread_mutex_lock(&events->lock);
    mesh_list_free_all(&events->pending);
    mesh_fd_close(&events->doorbell);
    pthread_mutex_unlock(&events->lock);
}

void mesh_events_post(struct mesh_events *events, enum mesh_event_kind kind, uint64_t subject,
                      uint64_t detail, const void *payload, size_t length)
{
    pthread_mutex_lock(&events->lock);
    if (events->doorbell >= 0) {
        struct mesh_event *event = mesh_alloc_zeroed(sizeof *event + length);
        event->kind = kind;
        event->subject = subject;
        event->detail = detail;
        event->length = length;
        if (length)
            memcpy(event->payload, payload, length);
        events->payload_bytes += length;
        if (mesh_list_is_empty(&events->pending))
            mesh_doorbell_ring(events->doorbell);
        mesh_list_append(&events->pending, &event->node);
    }
    pthread_mutex_unlock(&events->lock);
}

struct mesh_event *mesh_events_take(struct mesh_events *events)
{
    struct mesh_event *event = NULL;
    pthread_mutex_lock(&events->lock);
    if (!mesh_list_is_empty(&events->pending)) {
        event = MESH_OWNER(events->pending.next, struct mesh_event, node);
        mesh_list_remove(&event->node);
        events->payload_bytes -= event->length;
        if (mesh_list_is_empty(&events->pending))
            mesh_doorbell_clear(events->doorbell);
    }
    pthread_mutex_unlock(&events->lock);
    return event;
}
