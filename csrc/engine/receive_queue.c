#include "engine/receive_queue.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu_quirks.h"
#include "link/context.h"
#include "link/peer.h"

/* The bytes of a receive's buffer that its message overwrote, and that a shorter message would
 * leave alone. They are restored if the receive moves up. */
struct mesh_backup {
    uint64_t offset, length;
    char bytes[];
};

#define FIRST(list, type) MESH_OWNER((list)->next, struct type, node)

struct mesh_receive_queue *mesh_receive_queue_open(struct mesh_receive_queues *table,
                                                   struct mesh_match_key key)
{
    const char *sender = key.kind == MESH_AM_NOTIFICATION ? "" : key.sender;
    int64_t rts_id = key.kind == MESH_AM_RNDV_FIN ? key.rts_id : 0;
    uint64_t hash = (uint64_t)rts_id * MESH_AM_KINDS + key.kind;
    for (const char *at = sender; *at; at++)
        hash = (hash ^ (uint8_t)*at) * UINT64_C(0x100000001b3);
    struct mesh_receive_queue *first = mesh_map_get(&table->by_hash, hash);
    for (struct mesh_receive_queue *queue = first; queue; queue = queue->same_hash)
        if (queue->kind == key.kind && queue->rts_id == rts_id && !strcmp(queue->sender, sender))
            return queue;

    struct mesh_receive_queue *queue = mesh_alloc_zeroed(sizeof *queue + strlen(sender) + 1);
    *queue = (struct mesh_receive_queue){
        .hash = hash, .table = table, .kind = key.kind, .rts_id = rts_id};
    strcpy(queue->sender, sender);
    mesh_list_init(&queue->ams);
    mesh_list_init(&queue->receives);
    mesh_list_init(&queue->reserved);
    mesh_list_init(&queue->matched);
    mesh_list_append(&table->all, &queue->node);
    if (first) {
        queue->same_hash = first->same_hash;
        first->same_hash = queue;
    } else {
        mesh_map_add(&table->by_hash, hash, queue);
    }
    return queue;
}

static void free_queue(struct mesh_receive_queue *queue)
{
    struct mesh_receive_queue *first = mesh_map_remove(&queue->table->by_hash, queue->hash),
                              **link = &first;
    while (*link != queue)
        link = &(*link)->same_hash;
    *link = queue->same_hash;
    if (first)
        mesh_map_add(&queue->table->by_hash, queue->hash, first);
    mesh_list_remove(&queue->node);
    free(queue);
}

struct mesh_match_key mesh_match_key_of(const struct mesh_am *am)
{
    enum mesh_am_kind kind = (enum mesh_am_kind)am->header.kind;
    return (struct mesh_match_key){kind == MESH_AM_RNDV_CANCEL ? MESH_AM_MESSAGE : kind,
                                   am->sender->alias, am->header.number};
}

/* Returns the position for a message that has been given back. That is at or near the front. */
static struct mesh_list *place_in(struct mesh_list *ams, const struct mesh_am *am)
{
    struct mesh_list *place = ams->next;
    while (place != ams && MESH_OWNER(place, struct mesh_am, node)->serial < am->serial)
        place = place->next;
    return place;
}

void mesh_receive_queue_store(struct mesh_receive_queue *queue, struct mesh_list *place,
                              struct mesh_am *am)
{
    if (queue->table->ended || am->is_cancelled) {
        mesh_am_free(mesh_am_return_credit(am));
        return;
    }
    queue->table->unread[queue->kind] += mesh_am_cost(am);
    mesh_list_append(place, &am->node);
}

struct mesh_am *mesh_receive_queue_take(struct mesh_receive_queue *queue, struct mesh_am *am)
{
    queue->table->unread[queue->kind] -= mesh_am_cost(am);
    mesh_list_remove(&am->node);
    return mesh_am_return_credit(am);
}

static void unreserve_last(struct mesh_receive_queue *queue)
{
    struct mesh_am *am = MESH_OWNER(queue->reserved.prev, struct mesh_am, node);
    mesh_list_remove(&am->node);
    /* No other receive will wait for this FIN. */
    am->is_cancelled |= queue->kind == MESH_AM_RNDV_FIN;
    mesh_receive_queue_store(queue, place_in(&queue->ams, am), am);
}

void mesh_receive_detach(struct mesh_transfer *receive)
{
    mesh_list_remove(&receive->node);
    struct mesh_receive_queue *queue = receive->receive_queue;
    if (queue && queue->claimant == receive)
        queue->claimant = NULL;
    if (queue && queue->last_claimant == receive)
        queue->last_claimant = NULL;
    receive->receive_queue = NULL;
}

void mesh_receive_fail(struct mesh_transfer *receive, const struct mesh_error *error)
{
    bool was_served = mesh_transfer_is_done(receive);
    struct mesh_receive_queue *queue = receive->receive_queue;
    mesh_receive_detach(receive);
    receive->error = mesh_alloc_copy(error, sizeof *error);
    if (was_served)
        unreserve_last(queue);
    else
        mesh_transfer_finish(receive);
}

/* Copies a message into the receive's buffer. If it does not fit, fails the receive and returns
 * false. */
static bool copy_in(struct mesh_transfer *receive, const struct mesh_am *am)
{
    if (am->header.kind != MESH_AM_MESSAGE || receive->copied == am->serial)
        return true;
    if (am->header.size > receive->capacity) {
        struct mesh_error error;
        mesh_fail(&error, MESH_OUT_OF_BOUNDS,
                  "the next message from peer '%s' has %" PRIu64 " bytes, and the buffer only "
                  "%" PRIu64 "; the message is kept, so call recv again with a larger one",
                  am->sender->alias, am->header.size, receive->capacity);
        mesh_receive_fail(receive, &error);
        return false;
    }
    const struct mesh_backup *backup = receive->backup;
    uint64_t least = receive->receive_queue->least_size;
    if (backup) {
        memcpy(receive->buffer + backup->offset, backup->bytes, backup->length);
    } else if (!receive->copied && am->length > least) {
        receive->backup = mesh_alloc_zeroed(sizeof *backup + am->length - least);
        *receive->backup = (struct mesh_backup){least, am->length - least};
        memcpy(receive->backup->bytes, receive->buffer + least, am->length - least);
    }
    if (am->length)
        mesh_copy(receive->buffer, am->payload, am->length);
    receive->copied = am->serial;
    return true;
}

void mesh_receive_queue_match(struct mesh_receive_queue *queue)
{
    while (!queue->claimant && !mesh_list_is_empty(&queue->ams) &&
           !mesh_list_is_empty(&queue->receives)) {
        struct mesh_am *am = FIRST(&queue->ams, mesh_am);
        struct mesh_transfer *receive = FIRST(&queue->receives, mesh_transfer);
        if (mesh_list_is_empty(&queue->matched))
            queue->least_size =
                queue->last_claimant ? queue->last_claimant->am->header.size : UINT64_MAX;
        if (!copy_in(receive, am))
            continue;
        queue->least_size = MESH_MIN(queue->least_size, am->header.size);
        mesh_list_append(&queue->reserved, &mesh_receive_queue_take(queue, am)->node);
        mesh_list_remove(&receive->node);
        mesh_list_append(&queue->matched, &receive->node);
        queue->claimant = receive->claims ? receive : NULL;
        mesh_transfer_finish(receive);
    }
    if (!queue->claimant && !queue->last_claimant && mesh_list_is_empty(&queue->ams) &&
        mesh_list_is_empty(&queue->receives) && mesh_list_is_empty(&queue->matched))
        free_queue(queue);
}

void mesh_receive_queue_commit_oldest(struct mesh_receive_queue *queue)
{
    struct mesh_transfer *receive = FIRST(&queue->matched, mesh_transfer);
    struct mesh_am *am = FIRST(&queue->reserved, mesh_am);
    if (!copy_in(receive, am))
        return;
    mesh_list_remove(&am->node);
    mesh_list_remove(&receive->node);
    receive->am = am;
    free(receive->backup);
    receive->backup = NULL;
    if (queue->last_claimant)
        mesh_receive_detach(queue->last_claimant);
    if (receive != queue->claimant)
        receive->receive_queue = NULL;
}

void mesh_receive_queue_post(struct mesh_receive_queue *queue, struct mesh_list *place,
                             struct mesh_transfer *receive)
{
    if (queue->table->ended) {
        mesh_receive_fail(receive, queue->table->ended);
        return;
    }
    receive->is_receive = true;
    receive->receive_queue = queue;
    mesh_list_append(place, &receive->node);
    if (receive->deadline != MESH_NEVER)
        mesh_deadlines_add(receive->context, receive, receive->deadline);
}

void mesh_receive_queue_give_back(struct mesh_receive_queue *queue, struct mesh_transfer *receive,
                                  const struct mesh_error *error)
{
    mesh_list_append(place_in(&queue->reserved, receive->am), &receive->am->node);
    receive->am = NULL;
    mesh_receive_fail(receive, error);
}
