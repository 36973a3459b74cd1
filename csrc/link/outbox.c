#include "link/outbox.h"

#include "link/dialogue.h"
#include "link/link.h"
#include "link/peer.h"

static void flush_kind(struct mesh_peer *peer, uint64_t kind)
{
    struct mesh_link *link = peer->link;
    if (!link || link->is_draining)
        return;
    MESH_LIST_EACH(struct mesh_am, am, &peer->outbox[kind], node)
    {
        if (am->state != MESH_AM_READY ||
            (am->transfer->deadline != MESH_NEVER && !link->clocks.is_known) ||
            link->credit_used[kind] + mesh_am_cost(am) > MESH_AM_WINDOW)
            return;
        link->credit_used[kind] += mesh_am_cost(am);
        am->state = MESH_AM_SENT;
        am->header.expires = mesh_clocks_convert(&link->clocks, am->transfer->deadline);
        mesh_list_remove(&am->node);
        mesh_list_append(&link->ams_sent, &am->node);
        mesh_dialogue_note_sending(link);
        mesh_control_send(&link->control, MESH_FRAME_AM, &am->header,
                          sizeof am->header + am->length);
    }
}

void mesh_outbox_flush(struct mesh_peer *peer)
{
    for (uint64_t kind = 0; kind < MESH_AM_KINDS; kind++)
        flush_kind(peer, kind);
}

bool mesh_outbox_must_wait(struct mesh_transfer *transfer)
{
    struct mesh_peer *peer = transfer->peer;
    struct mesh_am *am = transfer->am;
    uint64_t kind = am->header.kind;
    bool must_wait = !transfer->error && am->state != MESH_AM_ARRIVED;
    if (!must_wait && am->state == MESH_AM_SENT) {
        am->transfer = NULL; /* The message stays in `ams_sent`, since its ack will still come. */
        transfer->am = NULL;
    } else if (!must_wait) {
        mesh_list_remove(&am->node);
        mesh_am_free(am);
        transfer->am = NULL;
    } else if (peer->link) {
        am->state = MESH_AM_READY;
    } else {
        mesh_peer_park(peer, transfer);
    }
    flush_kind(peer, kind);
    return must_wait;
}

void mesh_outbox_detach(struct mesh_link *link, const struct mesh_error *error)
{
    struct mesh_peer *peer = link->peer;
    for (int kind = 0; kind < MESH_AM_KINDS; kind++) {
        MESH_LIST_EACH(struct mesh_am, am, &peer->outbox[kind], node)
        {
            if (am->state != MESH_AM_READY)
                continue;
            am->state = MESH_AM_HELD;
            if (link->is_draining)
                mesh_peer_park(peer, am->transfer);
            else
                mesh_transfer_abort(am->transfer, error);
        }
    }
}

/* Ends a message that has been sent. `error` is null if it was accepted. */
static void finish_sent(struct mesh_am *am, const struct mesh_error *error)
{
    am->state = MESH_AM_ARRIVED;
    if (!am->transfer) {
        mesh_list_remove(&am->node);
        mesh_am_free(am);
    } else if (error) {
        mesh_transfer_abort(am->transfer, error);
    } else {
        mesh_transfer_try_finish(am->transfer);
    }
}

void mesh_outbox_close(struct mesh_link *link)
{
    MESH_LIST_EACH(struct mesh_am, am, &link->ams_sent, node)
    finish_sent(am, &link->error);
}

bool mesh_outbox_note_ack(struct mesh_link *link, uint32_t ack)
{
    struct mesh_peer *peer = link->peer;
    struct mesh_error error;

    if (ack == MESH_AM_EXPIRED)
        mesh_fail_timed_out(&error, peer);
    else if (ack != MESH_AM_ACCEPTED)
        mesh_fail(&error, MESH_INBOX_FULL,
                  "peer '%s' refused it: that agent holds as much unread as MESHRDMA_UNREAD_MIB "
                  "allows, from all its peers together",
                  peer->alias);
    pthread_mutex_lock(&peer->lock);
    bool is_due = !mesh_list_is_empty(&link->ams_sent);
    if (is_due)
        finish_sent(MESH_OWNER(link->ams_sent.next, struct mesh_am, node),
                    ack == MESH_AM_ACCEPTED ? NULL : &error);
    pthread_mutex_unlock(&peer->lock);
    return is_due;
}

bool mesh_outbox_add_credit(struct mesh_link *link, struct mesh_credit credit)
{
    pthread_mutex_lock(&link->peer->lock);
    bool is_due = credit.kind < MESH_AM_KINDS && credit.bytes <= link->credit_used[credit.kind];
    if (is_due) {
        link->credit_used[credit.kind] -= credit.bytes;
        flush_kind(link->peer, credit.kind);
    }
    pthread_mutex_unlock(&link->peer->lock);
    return is_due;
}
