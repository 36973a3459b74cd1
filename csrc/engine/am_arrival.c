#include "engine/am_arrival.h"

#include <string.h>

#include "engine/inbox.h"
#include "link/context.h"
#include "link/peer.h"

static bool is_cancelled_by(const struct mesh_am *am, const struct mesh_am *notice)
{
    return am->sender == notice->sender && am->header.number &&
           am->header.number == notice->header.number;
}

static void cancel_rts(struct mesh_receive_queue *queue, const struct mesh_am *notice)
{
    if (queue->claimant) { /* Only a receive that claims takes an RTS. */
        struct mesh_am *claimed = queue->claimant->am
                                      ? queue->claimant->am
                                      : MESH_OWNER(queue->reserved.prev, struct mesh_am, node);
        claimed->is_cancelled |= is_cancelled_by(claimed, notice);
    }
    MESH_LIST_EACH(struct mesh_am, am, &queue->ams, node)
    {
        if (is_cancelled_by(am, notice)) {
            mesh_am_free(mesh_receive_queue_take(queue, am));
            return;
        }
    }
}

/* Decides whether to accept a message. One that a receive awaits never counts against the limit, so
 * a full inbox still works. */
static enum mesh_am_ack admit(struct mesh_inbox *inbox, struct mesh_receive_queue *queue,
                              const struct mesh_am *am)
{
    uint64_t kind = am->header.kind, unread = inbox->queues.unread[kind];
    if (am->header.expires != MESH_NEVER && mesh_now() >= am->header.expires)
        return MESH_AM_EXPIRED;
    inbox->is_refusing[kind] &= unread > inbox->unread_limit / 2;
    if (kind > MESH_AM_MESSAGE || !mesh_list_is_empty(&queue->receives) ||
        unread + mesh_am_cost(am) <= inbox->unread_limit)
        return MESH_AM_ACCEPTED;
    inbox->refused++;
    if (!inbox->is_refusing[kind])
        mesh_events_post(&am->sender->context->events, MESH_EVENT_INBOX_FULL, 0, kind,
                         am->sender->alias, strlen(am->sender->alias));
    inbox->is_refusing[kind] = true;
    return MESH_AM_REFUSED;
}

static void enqueue(struct mesh_inbox *inbox, struct mesh_link *link, struct mesh_am *am)
{
    struct mesh_receive_queue *queue =
        mesh_receive_queue_open(&inbox->queues, mesh_match_key_of(am));
    uint64_t kind = am->header.kind;
    uint32_t ack = admit(inbox, queue, am);
    /* The ack is sent before the program can see the message, since the program may exit the moment
     * it does. It is sent under the inbox's lock, so that whoever hears of the ack finds the
     * message in the inbox. */
    mesh_control_send(&link->control, MESH_FRAME_ARRIVED, &ack, sizeof ack);
    am->serial = ++inbox->queues.arrivals;
    if (kind == MESH_AM_RNDV_CANCEL)
        cancel_rts(queue, am);
    /* A sender posts its receive for a FIN before it sends the RTS, so no later receive will want
     * it. */
    if (ack != MESH_AM_ACCEPTED || kind == MESH_AM_RNDV_CANCEL ||
        (kind == MESH_AM_RNDV_FIN && mesh_list_is_empty(&queue->receives)))
        mesh_am_free(mesh_am_return_credit(am));
    else
        mesh_receive_queue_store(queue, &queue->ams, am);
    mesh_receive_queue_match(queue);
}

static bool is_well_formed(struct mesh_am_header header, uint32_t length)
{
    bool is_rts = header.kind == MESH_AM_MESSAGE && header.number;
    return header.kind < MESH_AM_KINDS && length <= MESH_MAX_PAYLOAD &&
           (is_rts ? !length : header.size == length);
}

bool mesh_am_deliver(struct mesh_link *link, const char *body, uint32_t length)
{
    struct mesh_am_header header;
    if (length < sizeof header)
        return false;
    memcpy(&header, body, sizeof header);
    length -= sizeof header;
    struct mesh_am *am =
        is_well_formed(header, length) ? mesh_am_new(header, body + sizeof header, length) : NULL;
    if (!am || !mesh_am_take_credit(link, am)) {
        mesh_am_free(am);
        return false;
    }
    am->sender = mesh_peer_ref(link->peer);
    am->link_id = link->id;
    mesh_dialogue_note_arrival(link);
    struct mesh_inbox *inbox = link->peer->context->inbox;
    pthread_mutex_lock(&inbox->lock);
    enqueue(inbox, link, am);
    pthread_mutex_unlock(&inbox->lock);
    return true;
}
