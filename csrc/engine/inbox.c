#include "engine/inbox.h"

#include <stdlib.h>
#include <string.h>

#include "link/context.h"

void mesh_inbox_init(struct mesh_inbox *inbox)
{
    pthread_mutex_init(&inbox->lock, NULL);
    mesh_list_init(&inbox->queues.all);
    inbox->unread_limit = UINT64_MAX;
}

void mesh_inbox_free(struct mesh_inbox *inbox)
{
    mesh_map_clear(&inbox->queues.by_hash);
    free(inbox->queues.ended);
}

/* The receive's buffer holds the payload, so the transfer need not keep a second copy alive. */
static void drop_payload(struct mesh_transfer *receive)
{
    struct mesh_am *am = receive->am;
    if (!am || am->header.kind != MESH_AM_MESSAGE || !am->length)
        return;
    am->length = 0;
    receive->am = mesh_alloc_copy(am, sizeof *am);
    mesh_list_init(&receive->am->node);
    free(am);
}

static struct mesh_inbox *lock_inbox(struct mesh_context *context)
{
    pthread_mutex_lock(&context->inbox->lock);
    return context->inbox;
}

void mesh_inbox_receive(struct mesh_transfer *transfer, struct mesh_match_key key, char *buffer,
                        uint64_t capacity)
{
    transfer->buffer = buffer;
    transfer->capacity = capacity;
    struct mesh_inbox *inbox = lock_inbox(transfer->context);
    struct mesh_receive_queue *queue = mesh_receive_queue_open(&inbox->queues, key);
    mesh_receive_queue_post(queue, &queue->receives, transfer);
    mesh_receive_queue_match(queue);
    pthread_mutex_unlock(&inbox->lock);
}

void mesh_inbox_take_notifications(struct mesh_inbox *inbox, struct mesh_list *ams)
{
    mesh_list_init(ams);
    pthread_mutex_lock(&inbox->lock);
    struct mesh_receive_queue *queue = mesh_receive_queue_open(
        &inbox->queues, (struct mesh_match_key){.kind = MESH_AM_NOTIFICATION});
    MESH_LIST_EACH(struct mesh_am, am, &queue->ams, node)
    mesh_list_append(ams, &mesh_receive_queue_take(queue, am)->node);
    while (!mesh_list_is_empty(ams) && !mesh_list_is_empty(&queue->matched))
        mesh_receive_queue_commit_oldest(queue);
    mesh_receive_queue_match(queue);
    pthread_mutex_unlock(&inbox->lock);
}

void mesh_inbox_commit(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->context);
    struct mesh_receive_queue *queue = transfer->receive_queue;
    while (mesh_list_is_linked(&transfer->node))
        mesh_receive_queue_commit_oldest(queue);
    if (!transfer->claims)
        drop_payload(transfer);
    if (queue)
        mesh_receive_queue_match(queue);
    pthread_mutex_unlock(&inbox->lock);
}

/* Fails a receive that is waiting or matched, and otherwise returns false. Needs the lock. */
static bool withdraw(struct mesh_transfer *receive, const struct mesh_error *error)
{
    struct mesh_receive_queue *queue = receive->receive_queue;
    if (!mesh_list_is_linked(&receive->node))
        return false;
    mesh_receive_fail(receive, error);
    mesh_receive_queue_match(queue);
    return true;
}

static const struct mesh_error cancelled = {
    MESH_CANCELLED, "the wait was cancelled, and has taken nothing from the sender"};

bool mesh_inbox_cancel(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->context);
    bool is_in_time = withdraw(transfer, &cancelled);
    pthread_mutex_unlock(&inbox->lock);
    return is_in_time;
}

void mesh_inbox_discard(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->context);
    if (!withdraw(transfer, &cancelled) && transfer->am) {
        struct mesh_receive_queue *queue = transfer->receive_queue =
            mesh_receive_queue_open(&inbox->queues, mesh_match_key_of(transfer->am));
        mesh_receive_queue_give_back(queue, transfer, &cancelled);
        mesh_receive_queue_match(queue);
    }
    pthread_mutex_unlock(&inbox->lock);
}

static bool is_cancelled_or_expired(const struct mesh_am *am)
{
    return am->is_cancelled || mesh_now() >= am->header.expires;
}

bool mesh_inbox_end_claim(struct mesh_transfer *transfer, enum mesh_claim_end how,
                          struct mesh_transfer *successor)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->context);
    struct mesh_receive_queue *queue = transfer->receive_queue;
    bool applies =
        queue && transfer->am && (how != MESH_CLAIM_NEXT || is_cancelled_or_expired(transfer->am));
    if (applies) {
        if (how == MESH_CLAIM_GIVE_BACK || (how == MESH_CLAIM_DROP && queue->claimant == transfer))
            mesh_receive_queue_give_back(queue, transfer, &cancelled);
        mesh_receive_detach(transfer);
        if (how == MESH_CLAIM_KEEP && !inbox->queues.ended) {
            queue->last_claimant = transfer;
            transfer->receive_queue = queue;
        } else {
            drop_payload(transfer);
        }
        if (how == MESH_CLAIM_NEXT) {
            successor->buffer = transfer->buffer;
            successor->capacity = transfer->capacity;
            mesh_receive_queue_post(queue, queue->receives.next, successor);
        }
        mesh_receive_queue_match(queue);
    }
    pthread_mutex_unlock(&inbox->lock);
    return applies;
}

void mesh_inbox_expire(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->context);
    if (!mesh_transfer_is_done(transfer)) {
        const char *sender = transfer->receive_queue->sender;
        struct mesh_error error;
        mesh_fail(&error, MESH_TIMED_OUT, "nothing came from %s%s%s within the timeout",
                  *sender ? "peer '" : "any peer", sender, *sender ? "'" : "");
        withdraw(transfer, &error);
    }
    pthread_mutex_unlock(&inbox->lock);
}

bool mesh_inbox_is_awaited(struct mesh_inbox *inbox, const char *sender)
{
    bool is_awaited = false;
    pthread_mutex_lock(&inbox->lock);
    MESH_LIST_EACH(struct mesh_receive_queue, queue, &inbox->queues.all, node)
    is_awaited |= !mesh_list_is_empty(&queue->receives) && !strcmp(queue->sender, sender);
    pthread_mutex_unlock(&inbox->lock);
    return is_awaited;
}

static void fail_receives(struct mesh_receive_queue *queue, const struct mesh_error *error)
{
    struct mesh_list *am = queue->ams.next;
    MESH_LIST_EACH(struct mesh_transfer, receive, &queue->receives, node)
    {
        if (am == &queue->ams)
            mesh_receive_fail(receive, error);
        else
            am = am->next;
    }
    mesh_receive_queue_match(queue);
}

void mesh_inbox_fail_receives(struct mesh_inbox *inbox, const char *sender,
                              const struct mesh_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    MESH_LIST_EACH(struct mesh_receive_queue, queue, &inbox->queues.all, node)
    if (!strcmp(queue->sender, sender))
        fail_receives(queue, error);
    pthread_mutex_unlock(&inbox->lock);
}

void mesh_inbox_end(struct mesh_inbox *inbox, const struct mesh_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    if (!inbox->queues.ended)
        inbox->queues.ended = mesh_alloc_copy(error, sizeof *error);
    MESH_LIST_EACH(struct mesh_receive_queue, queue, &inbox->queues.all, node)
    {
        /* Commit them all, so that no buffer is written later. */
        while (!mesh_list_is_empty(&queue->matched))
            mesh_receive_queue_commit_oldest(queue);
        if (queue->last_claimant)
            mesh_receive_detach(queue->last_claimant);
        while (!mesh_list_is_empty(&queue->ams))
            mesh_am_free(
                mesh_receive_queue_take(queue, MESH_OWNER(queue->ams.next, struct mesh_am, node)));
        fail_receives(queue, error);
    }
    pthread_mutex_unlock(&inbox->lock);
}
