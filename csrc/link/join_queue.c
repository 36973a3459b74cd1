#include "link/join_queue.h"

#include "link/context.h"
#include "link/transfer.h"

void mesh_join_queue_init(struct mesh_join_queue *queue)
{
    pthread_mutex_init(&queue->lock, NULL);
    mesh_list_init(&queue->ended);
}

void mesh_join_queue_watch(struct mesh_join_queue *queue, struct mesh_part *part)
{
    pthread_mutex_lock(&queue->lock);
    part->next = part->transfer->parts;
    part->transfer->parts = part;
    pthread_mutex_unlock(&queue->lock);
}

void mesh_join_queue_post(struct mesh_context *context, struct mesh_transfer *transfer)
{
    struct mesh_join_queue *queue = &context->join_queue;
    pthread_mutex_lock(&queue->lock);
    bool was_empty = mesh_list_is_empty(&queue->ended);
    for (; transfer->parts; transfer->parts = transfer->parts->next)
        mesh_list_append(&queue->ended, &transfer->parts->node);
    pthread_mutex_unlock(&queue->lock);
    if (was_empty)
        mesh_context_wake_monitor(context);
}

struct mesh_part *mesh_join_queue_take(struct mesh_join_queue *queue)
{
    struct mesh_part *part = NULL;
    pthread_mutex_lock(&queue->lock);
    if (!mesh_list_is_empty(&queue->ended)) {
        part = MESH_OWNER(queue->ended.next, struct mesh_part, node);
        mesh_list_remove(&part->node);
    }
    pthread_mutex_unlock(&queue->lock);
    return part;
}
