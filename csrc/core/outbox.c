#include "core/outbox.h"

#include <string.h>

#include "core/link.h"
#include "core/peer.h"

static void flush_kind(struct mr_peer *peer, uint64_t kind)
{
    struct mr_link *link = peer->link;
    if (!link || link->is_draining)
        return;
    MR_LIST_EACH (struct mr_letter, letter, &peer->outbox[kind], node) {
        if (letter->stage != MR_LETTER_READY ||
            (letter->transfer->deadline != MR_NEVER && !link->clocks.is_known) ||
            link->credit_used[kind] + mr_letter_cost(letter) > MR_LETTER_WINDOW)
            return;
        link->credit_used[kind] += mr_letter_cost(letter);
        letter->stage = MR_LETTER_SENT;
        letter->envelope.expires = mr_clocks_convert(&link->clocks, letter->transfer->deadline);
        mr_list_remove(&letter->node);
        mr_list_append(&link->letters_sent, &letter->node);
        mr_control_send(&link->control, MR_FRAME_LETTER, &letter->envelope,
                        sizeof letter->envelope + letter->length);
    }
}

void mr_outbox_flush(struct mr_peer *peer)
{
    for (uint64_t kind = 0; kind < MR_LETTER_KINDS; kind++)
        flush_kind(peer, kind);
}

bool mr_outbox_keeps(struct mr_transfer *transfer)
{
    struct mr_peer *peer = transfer->peer;
    struct mr_letter *letter = transfer->letter;
    uint64_t kind = letter->envelope.kind;
    bool keeps = !transfer->error && letter->stage != MR_LETTER_ARRIVED;
    if (!keeps && letter->stage == MR_LETTER_SENT) {
        letter->transfer = NULL; /* it keeps its place, since its answer will still come */
        transfer->letter = NULL;
    } else if (!keeps) {
        mr_list_remove(&letter->node);
        mr_letter_free(letter);
        transfer->letter = NULL;
    } else if (peer->link) {
        letter->stage = MR_LETTER_READY;
    } else {
        mr_peer_park(peer, transfer);
    }
    flush_kind(peer, kind);
    return keeps;
}

void mr_outbox_detach(struct mr_link *link, const struct mr_error *error)
{
    struct mr_peer *peer = link->peer;
    for (int kind = 0; kind < MR_LETTER_KINDS; kind++) {
        MR_LIST_EACH (struct mr_letter, letter, &peer->outbox[kind], node) {
            if (letter->stage != MR_LETTER_READY)
                continue;
            letter->stage = MR_LETTER_HELD;
            if (link->is_draining)
                mr_peer_park(peer, letter->transfer);
            else
                mr_transfer_abort(letter->transfer, error);
        }
    }
}

/* Ends a letter that has left. `error` is null if it was accepted. */
static void conclude(struct mr_letter *letter, const struct mr_error *error)
{
    letter->stage = MR_LETTER_ARRIVED;
    if (!letter->transfer) {
        mr_list_remove(&letter->node);
        mr_letter_free(letter);
    } else if (error) {
        mr_transfer_abort(letter->transfer, error);
    } else {
        mr_transfer_settle(letter->transfer);
    }
}

void mr_outbox_close(struct mr_link *link)
{
    MR_LIST_EACH (struct mr_letter, letter, &link->letters_sent, node)
        conclude(letter, &link->error);
}

bool mr_outbox_note_answer(struct mr_link *link, const struct mr_frame *frame)
{
    struct mr_peer *peer = link->peer;
    struct mr_error error;
    uint32_t verdict;
    if (frame->length != sizeof verdict)
        return false;
    memcpy(&verdict, frame->body, sizeof verdict);
    if (verdict == MR_LETTER_EXPIRED)
        mr_fail_timed_out(&error, peer);
    else if (verdict != MR_LETTER_ACCEPTED)
        mr_fail(&error, MR_INBOX_FULL,
                "peer '%s' refused it: that agent holds as much unread as MESHRDMA_UNREAD_MIB "
                "allows, from all its peers together",
                peer->alias);
    pthread_mutex_lock(&peer->lock);
    bool is_due = !mr_list_is_empty(&link->letters_sent);
    if (is_due)
        conclude(MR_OWNER(link->letters_sent.next, struct mr_letter, node),
                 verdict == MR_LETTER_ACCEPTED ? NULL : &error);
    pthread_mutex_unlock(&peer->lock);
    return is_due;
}

bool mr_outbox_add_credit(struct mr_link *link, struct mr_credit credit)
{
    pthread_mutex_lock(&link->peer->lock);
    bool is_due = credit.kind < MR_LETTER_KINDS && credit.bytes <= link->credit_used[credit.kind];
    if (is_due) {
        link->credit_used[credit.kind] -= credit.bytes;
        flush_kind(link->peer, credit.kind);
    }
    pthread_mutex_unlock(&link->peer->lock);
    return is_due;
}
