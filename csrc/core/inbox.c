#include "core/inbox.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/copy.h"
#include "core/engine.h"
#include "core/link.h"
#include "core/peer.h"

struct tray {
    struct mr_list node;
    struct mr_list letters, receivers;
    struct mr_list served; /* receivers whose letters nobody has seen yet, oldest first */
    enum mr_letter_kind kind;
    int64_t ticket;
    char sender[];
};

void mr_inbox_init(struct mr_inbox *inbox)
{
    pthread_mutex_init(&inbox->lock, NULL);
    mr_list_init(&inbox->trays);
}

/* From here to the public functions, all need the inbox's lock. */

/* Finds or makes it. Follow with `serve`, which also removes an empty one. */
static struct tray *open_tray(struct mr_inbox *inbox, struct mr_address address)
{
    const char *sender = address.kind == MR_LETTER_NOTIFICATION ? "" : address.sender;
    int64_t ticket = address.kind == MR_LETTER_RECEIPT ? address.ticket : 0;
    MR_LIST_EACH (struct tray, tray, &inbox->trays, node)
        if (tray->kind == address.kind && tray->ticket == ticket && !strcmp(tray->sender, sender))
            return tray;
    struct tray *tray = mr_alloc_zeroed(sizeof *tray + strlen(sender) + 1);
    tray->kind = address.kind;
    tray->ticket = ticket;
    strcpy(tray->sender, sender);
    mr_list_init(&tray->letters);
    mr_list_init(&tray->receivers);
    mr_list_init(&tray->served);
    mr_list_append(&inbox->trays, &tray->node);
    return tray;
}

static struct mr_address address_of(const struct mr_letter *letter)
{
    enum mr_letter_kind kind = (enum mr_letter_kind)letter->envelope.kind;
    return (struct mr_address){kind == MR_LETTER_RECALL ? MR_LETTER_MESSAGE : kind,
                               letter->sender->alias, letter->envelope.number};
}

/* Credit goes back in lumps, but early enough that the largest letter always comes to fit. */
static void return_credit(struct mr_letter *letter)
{
    struct mr_peer *peer = letter->sender;
    uint32_t kind = (uint32_t)letter->envelope.kind;
    pthread_mutex_lock(&peer->lock);
    struct mr_link *link = peer->newest_link;
    if (link && link->id == letter->link_id &&
        (link->credit_owed[kind] += mr_letter_cost(letter)) >= MR_LETTER_WINDOW / 4) {
        struct mr_credit credit = {kind, link->credit_owed[kind]};
        link->credit_taken[kind] -= credit.bytes;
        link->credit_owed[kind] = 0;
        mr_control_send(&link->control, MR_FRAME_CREDIT, &credit, sizeof credit);
    }
    pthread_mutex_unlock(&peer->lock);
    letter->link_id = 0;
}

static struct mr_letter *take(struct mr_letter *letter)
{
    mr_list_remove(&letter->node);
    return_credit(letter);
    return letter;
}

static void end_receiver(struct mr_transfer *receiver, const struct mr_error *error)
{
    mr_list_remove(&receiver->node);
    receiver->error = mr_alloc_copy(error, sizeof *error);
    mr_transfer_finish(receiver);
}

static void hand_over(struct tray *tray, struct mr_letter *letter, struct mr_transfer *receiver)
{
    bool is_message = letter->envelope.kind == MR_LETTER_MESSAGE;
    if (is_message && letter->envelope.size > receiver->capacity) {
        struct mr_error error;
        mr_fail(&error, MR_OUT_OF_BOUNDS,
                "the next message from peer '%s' has %" PRIu64 " bytes, and the buffer only "
                "%" PRIu64 "; the message is kept, so call recv again with a larger one",
                letter->sender->alias, letter->envelope.size, receiver->capacity);
        end_receiver(receiver, &error);
        return;
    }
    receiver->letter = take(letter);
    if (is_message && letter->length)
        mr_copy(receiver->buffer, letter->payload, letter->length);
    mr_list_remove(&receiver->node);
    if (tray->kind == MR_LETTER_NOTIFICATION || tray->kind == MR_LETTER_IMMEDIATE)
        mr_list_append(&tray->served, &receiver->node);
    mr_transfer_finish(receiver);
}

static void serve(struct tray *tray)
{
    while (!mr_list_is_empty(&tray->letters) && !mr_list_is_empty(&tray->receivers))
        hand_over(tray, MR_OWNER(tray->letters.next, struct mr_letter, node),
                  MR_OWNER(tray->receivers.next, struct mr_transfer, node));
    if (mr_list_is_empty(&tray->letters) && mr_list_is_empty(&tray->receivers) &&
        mr_list_is_empty(&tray->served)) {
        mr_list_remove(&tray->node);
        free(tray);
    }
}

static void recall(struct tray *tray, const struct mr_letter *notice)
{
    MR_LIST_EACH (struct mr_letter, letter, &tray->letters, node)
        if (letter->sender == notice->sender && letter->envelope.number &&
            letter->envelope.number == notice->envelope.number)
            mr_letter_free(take(letter));
}

static void file(struct mr_inbox *inbox, struct mr_letter *letter)
{
    struct tray *tray = open_tray(inbox, address_of(letter));
    uint64_t kind = letter->envelope.kind;
    letter->serial = ++inbox->arrivals;
    if (kind == MR_LETTER_RECALL)
        recall(tray, letter);
    /* A sender waits for a receipt from before its ticket leaves, or never will. */
    if (inbox->ended || kind == MR_LETTER_RECALL ||
        (kind == MR_LETTER_RECEIPT && mr_list_is_empty(&tray->receivers)))
        mr_letter_free(take(letter));
    else
        mr_list_append(&tray->letters, &letter->node);
    serve(tray);
}

static void give_back(struct mr_inbox *inbox, struct mr_transfer *receiver)
{
    struct mr_letter *letter = receiver->letter;
    struct tray *tray = open_tray(inbox, address_of(letter));
    receiver->letter = NULL;
    mr_list_remove(&receiver->node);
    /* Later receivers move up, or the program would see their letters before this one. */
    MR_LIST_EACH (struct mr_transfer, other, &tray->served, node) {
        struct mr_letter *theirs = other->letter;
        if (theirs->serial > letter->serial) {
            other->letter = letter;
            letter = theirs;
        }
    }
    struct mr_list *place = tray->letters.next;
    while (place != &tray->letters &&
           MR_OWNER(place, struct mr_letter, node)->serial < letter->serial)
        place = place->next;
    if (inbox->ended)
        mr_letter_free(letter);
    else
        mr_list_append(place, &letter->node);
    serve(tray);
}

static bool is_well_formed(struct mr_envelope envelope, uint32_t length)
{
    bool is_ticket = envelope.kind == MR_LETTER_MESSAGE && envelope.number;
    return envelope.kind < MR_LETTER_KINDS && length <= MR_MAX_PAYLOAD &&
           (is_ticket ? !length : envelope.size == length);
}

static bool accept_letter(struct mr_link *link, const struct mr_letter *letter)
{
    uint32_t *taken = &link->credit_taken[letter->envelope.kind];
    pthread_mutex_lock(&link->peer->lock);
    bool fits = (*taken += mr_letter_cost(letter)) <= MR_LETTER_WINDOW;
    pthread_mutex_unlock(&link->peer->lock);
    /* Before the program can see it, since that may exit the moment it does; and under the inbox's
     * lock, so that whoever hears of the arrival finds it filed. */
    if (fits)
        mr_control_send(&link->control, MR_FRAME_ARRIVED, NULL, 0);
    return fits;
}

bool mr_inbox_deliver(struct mr_link *link, const char *body, uint32_t length)
{
    struct mr_envelope envelope;
    if (length < sizeof envelope)
        return false;
    memcpy(&envelope, body, sizeof envelope);
    length -= sizeof envelope;
    struct mr_letter *letter = is_well_formed(envelope, length)
                                   ? mr_letter_new(envelope, body + sizeof envelope, length)
                                   : NULL;
    if (!letter)
        return false;
    struct mr_inbox *inbox = &link->peer->engine->inbox;
    pthread_mutex_lock(&inbox->lock);
    bool is_accepted = accept_letter(link, letter);
    if (is_accepted) {
        letter->sender = mr_peer_ref(link->peer);
        letter->link_id = link->id;
        file(inbox, letter);
    }
    pthread_mutex_unlock(&inbox->lock);
    if (!is_accepted)
        mr_letter_free(letter);
    return is_accepted;
}

void mr_inbox_receive(struct mr_transfer *transfer, struct mr_address address, char *buffer,
                      uint64_t capacity)
{
    struct mr_inbox *inbox = &transfer->engine->inbox;
    transfer->buffer = buffer;
    transfer->capacity = capacity;
    pthread_mutex_lock(&inbox->lock);
    if (inbox->ended) {
        end_receiver(transfer, inbox->ended);
    } else {
        struct tray *tray = open_tray(inbox, address);
        mr_list_append(&tray->receivers, &transfer->node);
        serve(tray);
    }
    pthread_mutex_unlock(&inbox->lock);
}

void mr_inbox_take_notifications(struct mr_inbox *inbox, struct mr_list *letters)
{
    mr_list_init(letters);
    pthread_mutex_lock(&inbox->lock);
    struct tray *tray = open_tray(inbox, (struct mr_address){.kind = MR_LETTER_NOTIFICATION});
    MR_LIST_EACH (struct mr_letter, letter, &tray->letters, node)
        mr_list_append(letters, &take(letter)->node);
    serve(tray);
    pthread_mutex_unlock(&inbox->lock);
}

void mr_inbox_keep(struct mr_transfer *transfer)
{
    struct mr_inbox *inbox = &transfer->engine->inbox;
    pthread_mutex_lock(&inbox->lock);
    struct mr_letter *letter = transfer->letter;
    if (mr_list_is_linked(&transfer->node)) {
        mr_list_remove(&transfer->node);
        serve(open_tray(inbox, address_of(letter)));
    } else if (letter && letter->envelope.kind == MR_LETTER_MESSAGE && letter->length) {
        letter->length = 0; /* the buffer has the payload */
        transfer->letter = mr_alloc_copy(letter, sizeof *letter);
        mr_list_init(&transfer->letter->node);
        free(letter);
    }
    pthread_mutex_unlock(&inbox->lock);
}

bool mr_inbox_cancel(struct mr_transfer *transfer, bool even_if_served)
{
    struct mr_inbox *inbox = &transfer->engine->inbox;
    struct mr_error error;
    mr_fail(&error, MR_CANCELLED, "the wait was cancelled, and has taken nothing from the sender");
    pthread_mutex_lock(&inbox->lock);
    bool is_waiting = !mr_transfer_is_done(transfer);
    bool gives_back =
        even_if_served && transfer->letter && transfer->letter->envelope.kind != MR_LETTER_RECEIPT;
    if (is_waiting) {
        end_receiver(transfer, &error);
        MR_LIST_EACH (struct tray, tray, &inbox->trays, node)
            serve(tray);
    } else if (gives_back) {
        give_back(inbox, transfer);
        transfer->error = mr_alloc_copy(&error, sizeof error);
    }
    pthread_mutex_unlock(&inbox->lock);
    return is_waiting || gives_back;
}

bool mr_inbox_is_awaited(struct mr_inbox *inbox, const char *sender)
{
    bool is_awaited = false;
    pthread_mutex_lock(&inbox->lock);
    MR_LIST_EACH (struct tray, tray, &inbox->trays, node)
        is_awaited |= !mr_list_is_empty(&tray->receivers) && !strcmp(tray->sender, sender);
    pthread_mutex_unlock(&inbox->lock);
    return is_awaited;
}

static void fail_receivers(struct tray *tray, const struct mr_error *error)
{
    MR_LIST_EACH (struct mr_transfer, receiver, &tray->receivers, node)
        end_receiver(receiver, error);
    serve(tray);
}

void mr_inbox_fail_receivers(struct mr_inbox *inbox, const char *sender,
                             const struct mr_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    MR_LIST_EACH (struct tray, tray, &inbox->trays, node)
        if (!strcmp(tray->sender, sender))
            fail_receivers(tray, error);
    pthread_mutex_unlock(&inbox->lock);
}

void mr_inbox_end(struct mr_inbox *inbox, const struct mr_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    if (!inbox->ended)
        inbox->ended = mr_alloc_copy(error, sizeof *error);
    MR_LIST_EACH (struct tray, tray, &inbox->trays, node) {
        while (!mr_list_is_empty(&tray->letters))
            mr_letter_free(take(MR_OWNER(tray->letters.next, struct mr_letter, node)));
        fail_receivers(tray, error);
    }
    pthread_mutex_unlock(&inbox->lock);
}
