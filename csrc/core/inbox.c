#include "core/inbox.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/copy.h"
#include "core/engine.h"
#include "core/link.h"
#include "core/peer.h"

struct mr_tray {
    struct mr_list node;
    struct mr_tray *same_hash;
    uint64_t hash;
    struct mr_inbox *inbox;

    /* All four are oldest first. `reserved` has one letter for each of `served`. */
    struct mr_list letters, receivers;
    struct mr_list reserved, served;
    struct mr_transfer *claimant;
    struct mr_transfer *last_claimant; /* while it can still give its letter back */
    uint64_t least_size;               /* of the letters that a receiver could move up to */

    enum mr_letter_kind kind;
    int64_t ticket;
    char sender[];
};

/* What a message overwrote that a shorter one, were its receiver to move up, would leave alone. */
struct mr_backup {
    uint64_t offset, length;
    char bytes[];
};

#define FIRST(list, type) MR_OWNER((list)->next, struct type, node)

void mr_inbox_init(struct mr_inbox *inbox)
{
    pthread_mutex_init(&inbox->lock, NULL);
    mr_list_init(&inbox->trays);
    inbox->unread_limit = UINT64_MAX;
}

/* From here to the public functions, all need the inbox's lock. */

/* Finds or makes it. Follow with `serve`, which also removes an empty one. */
static struct mr_tray *open_tray(struct mr_inbox *inbox, struct mr_address address)
{
    const char *sender = address.kind == MR_LETTER_NOTIFICATION ? "" : address.sender;
    int64_t ticket = address.kind == MR_LETTER_RECEIPT ? address.ticket : 0;
    uint64_t hash = (uint64_t)ticket * MR_LETTER_KINDS + address.kind;
    for (const char *at = sender; *at; at++)
        hash = (hash ^ (uint8_t)*at) * UINT64_C(0x100000001b3);
    struct mr_tray *first = mr_map_get(&inbox->trays_by_hash, hash);
    for (struct mr_tray *tray = first; tray; tray = tray->same_hash)
        if (tray->kind == address.kind && tray->ticket == ticket && !strcmp(tray->sender, sender))
            return tray;

    struct mr_tray *tray = mr_alloc_zeroed(sizeof *tray + strlen(sender) + 1);
    *tray = (struct mr_tray){.hash = hash, .inbox = inbox, .kind = address.kind, .ticket = ticket};
    strcpy(tray->sender, sender);
    mr_list_init(&tray->letters);
    mr_list_init(&tray->receivers);
    mr_list_init(&tray->reserved);
    mr_list_init(&tray->served);
    mr_list_append(&inbox->trays, &tray->node);
    if (first) {
        tray->same_hash = first->same_hash;
        first->same_hash = tray;
    } else {
        mr_map_add(&inbox->trays_by_hash, hash, tray);
    }
    return tray;
}

static void close_tray(struct mr_tray *tray)
{
    struct mr_tray *first = mr_map_remove(&tray->inbox->trays_by_hash, tray->hash), **link = &first;
    while (*link != tray)
        link = &(*link)->same_hash;
    *link = tray->same_hash;
    if (first)
        mr_map_add(&tray->inbox->trays_by_hash, tray->hash, first);
    mr_list_remove(&tray->node);
    free(tray);
}

static struct mr_address address_of(const struct mr_letter *letter)
{
    enum mr_letter_kind kind = (enum mr_letter_kind)letter->envelope.kind;
    return (struct mr_address){kind == MR_LETTER_RECALL ? MR_LETTER_MESSAGE : kind,
                               letter->sender->alias, letter->envelope.number};
}

/* Credit goes back in lumps, but early enough that the largest letter always comes to fit. */
static struct mr_letter *return_credit(struct mr_letter *letter)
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
    return letter;
}

/* Where a letter that has come back belongs. That is at the front, or close to it. */
static struct mr_list *place_in(struct mr_list *letters, const struct mr_letter *letter)
{
    struct mr_list *place = letters->next;
    while (place != letters && MR_OWNER(place, struct mr_letter, node)->serial < letter->serial)
        place = place->next;
    return place;
}

/* Puts it before `place` in the tray's `letters`. */
static void store(struct mr_tray *tray, struct mr_list *place, struct mr_letter *letter)
{
    if (tray->inbox->ended || letter->is_recalled) {
        mr_letter_free(return_credit(letter));
        return;
    }
    tray->inbox->unread[tray->kind] += mr_letter_cost(letter);
    mr_list_append(place, &letter->node);
}

static struct mr_letter *take(struct mr_tray *tray, struct mr_letter *letter)
{
    tray->inbox->unread[tray->kind] -= mr_letter_cost(letter);
    mr_list_remove(&letter->node);
    return return_credit(letter);
}

static void unreserve_last(struct mr_tray *tray)
{
    struct mr_letter *letter = MR_OWNER(tray->reserved.prev, struct mr_letter, node);
    mr_list_remove(&letter->node);
    letter->is_recalled |= tray->kind == MR_LETTER_RECEIPT; /* nobody else will wait for it */
    store(tray, place_in(&tray->letters, letter), letter);
}

static void leave_tray(struct mr_transfer *receiver)
{
    mr_list_remove(&receiver->node);
    if (receiver->tray && receiver->tray->claimant == receiver)
        receiver->tray->claimant = NULL;
    if (receiver->tray && receiver->tray->last_claimant == receiver)
        receiver->tray->last_claimant = NULL;
    receiver->tray = NULL;
}

static void fail(struct mr_transfer *receiver, const struct mr_error *error)
{
    bool was_served = mr_transfer_is_done(receiver);
    struct mr_tray *tray = receiver->tray;
    leave_tray(receiver);
    receiver->error = mr_alloc_copy(error, sizeof *error);
    if (was_served)
        unreserve_last(tray);
    else
        mr_transfer_finish(receiver);
}

/* False, and the receiver has failed, if it is a message that does not fit. */
static bool copy_in(struct mr_transfer *receiver, const struct mr_letter *letter)
{
    if (letter->envelope.kind != MR_LETTER_MESSAGE || receiver->copied == letter->serial)
        return true;
    if (letter->envelope.size > receiver->capacity) {
        struct mr_error error;
        mr_fail(&error, MR_OUT_OF_BOUNDS,
                "the next message from peer '%s' has %" PRIu64 " bytes, and the buffer only "
                "%" PRIu64 "; the message is kept, so call recv again with a larger one",
                letter->sender->alias, letter->envelope.size, receiver->capacity);
        fail(receiver, &error);
        return false;
    }
    const struct mr_backup *backup = receiver->backup;
    uint64_t least = receiver->tray->least_size;
    if (backup) {
        memcpy(receiver->buffer + backup->offset, backup->bytes, backup->length);
    } else if (!receiver->copied && letter->length > least) {
        receiver->backup = mr_alloc_zeroed(sizeof *backup + letter->length - least);
        *receiver->backup = (struct mr_backup){least, letter->length - least};
        memcpy(receiver->backup->bytes, receiver->buffer + least, letter->length - least);
    }
    if (letter->length)
        mr_copy(receiver->buffer, letter->payload, letter->length);
    receiver->copied = letter->serial;
    return true;
}

static void serve(struct mr_tray *tray)
{
    while (!tray->claimant && !mr_list_is_empty(&tray->letters) &&
           !mr_list_is_empty(&tray->receivers)) {
        struct mr_letter *letter = FIRST(&tray->letters, mr_letter);
        struct mr_transfer *receiver = FIRST(&tray->receivers, mr_transfer);
        if (mr_list_is_empty(&tray->served))
            tray->least_size =
                tray->last_claimant ? tray->last_claimant->letter->envelope.size : UINT64_MAX;
        if (!copy_in(receiver, letter))
            continue;
        tray->least_size = MR_MIN(tray->least_size, letter->envelope.size);
        mr_list_append(&tray->reserved, &take(tray, letter)->node);
        mr_list_remove(&receiver->node);
        mr_list_append(&tray->served, &receiver->node);
        tray->claimant = receiver->claims ? receiver : NULL;
        mr_transfer_finish(receiver);
    }
    if (!tray->claimant && !tray->last_claimant && mr_list_is_empty(&tray->letters) &&
        mr_list_is_empty(&tray->receivers) && mr_list_is_empty(&tray->served))
        close_tray(tray);
}

/* Gives the oldest receiver that was served its letter for good. */
static void settle_oldest(struct mr_tray *tray)
{
    struct mr_transfer *receiver = FIRST(&tray->served, mr_transfer);
    struct mr_letter *letter = FIRST(&tray->reserved, mr_letter);
    if (!copy_in(receiver, letter))
        return;
    mr_list_remove(&letter->node);
    mr_list_remove(&receiver->node);
    receiver->letter = letter;
    free(receiver->backup);
    receiver->backup = NULL;
    if (tray->last_claimant)
        leave_tray(tray->last_claimant);
    if (receiver != tray->claimant)
        receiver->tray = NULL;
}

/* A message's buffer has its payload, so the transfer need not keep a second copy alive. */
static void drop_payload(struct mr_transfer *receiver)
{
    struct mr_letter *letter = receiver->letter;
    if (!letter || letter->envelope.kind != MR_LETTER_MESSAGE || !letter->length)
        return;
    letter->length = 0;
    receiver->letter = mr_alloc_copy(letter, sizeof *letter);
    mr_list_init(&receiver->letter->node);
    free(letter);
}

static bool is_recalled_by(const struct mr_letter *letter, const struct mr_letter *notice)
{
    return letter->sender == notice->sender && letter->envelope.number &&
           letter->envelope.number == notice->envelope.number;
}

static void recall(struct mr_tray *tray, const struct mr_letter *notice)
{
    if (tray->claimant) { /* no other receiver takes a ticket */
        struct mr_letter *claimed = tray->claimant->letter
                                        ? tray->claimant->letter
                                        : MR_OWNER(tray->reserved.prev, struct mr_letter, node);
        claimed->is_recalled |= is_recalled_by(claimed, notice);
    }
    MR_LIST_EACH (struct mr_letter, letter, &tray->letters, node) {
        if (is_recalled_by(letter, notice)) {
            mr_letter_free(take(tray, letter));
            return;
        }
    }
}

/* A letter that a receiver awaits never counts against the limit, so a full inbox still works. */
static enum mr_verdict judge(struct mr_tray *tray, const struct mr_letter *letter)
{
    struct mr_inbox *inbox = tray->inbox;
    uint64_t kind = letter->envelope.kind, unread = inbox->unread[kind];
    if (letter->envelope.expires != MR_NEVER && mr_now() >= letter->envelope.expires)
        return MR_LETTER_EXPIRED;
    inbox->is_refusing[kind] &= unread > inbox->unread_limit / 2;
    if (kind > MR_LETTER_MESSAGE || !mr_list_is_empty(&tray->receivers) ||
        unread + mr_letter_cost(letter) <= inbox->unread_limit)
        return MR_LETTER_ACCEPTED;
    inbox->refused++;
    if (!inbox->is_refusing[kind])
        mr_events_post(&letter->sender->engine->events, MR_EVENT_INBOX_FULL, 0, kind,
                       letter->sender->alias, strlen(letter->sender->alias));
    inbox->is_refusing[kind] = true;
    return MR_LETTER_REFUSED;
}

static void file(struct mr_inbox *inbox, struct mr_link *link, struct mr_letter *letter)
{
    struct mr_tray *tray = open_tray(inbox, address_of(letter));
    uint64_t kind = letter->envelope.kind;
    uint32_t verdict = judge(tray, letter);
    /* Before the program can see it, since that may exit the moment it does; and under the inbox's
     * lock, so that whoever hears of the arrival finds it filed. */
    mr_control_send(&link->control, MR_FRAME_ARRIVED, &verdict, sizeof verdict);
    letter->serial = ++inbox->arrivals;
    if (kind == MR_LETTER_RECALL)
        recall(tray, letter);
    /* A sender waits for a receipt from before its ticket leaves, or never will. */
    if (verdict != MR_LETTER_ACCEPTED || kind == MR_LETTER_RECALL ||
        (kind == MR_LETTER_RECEIPT && mr_list_is_empty(&tray->receivers)))
        mr_letter_free(return_credit(letter));
    else
        store(tray, &tray->letters, letter);
    serve(tray);
}

static bool is_well_formed(struct mr_envelope envelope, uint32_t length)
{
    bool is_ticket = envelope.kind == MR_LETTER_MESSAGE && envelope.number;
    return envelope.kind < MR_LETTER_KINDS && length <= MR_MAX_PAYLOAD &&
           (is_ticket ? !length : envelope.size == length);
}

static bool take_credit(struct mr_link *link, const struct mr_letter *letter)
{
    uint32_t *taken = &link->credit_taken[letter->envelope.kind];
    pthread_mutex_lock(&link->peer->lock);
    bool fits = (*taken += mr_letter_cost(letter)) <= MR_LETTER_WINDOW;
    pthread_mutex_unlock(&link->peer->lock);
    return fits;
}

static struct mr_inbox *lock_inbox(struct mr_engine *engine)
{
    pthread_mutex_lock(&engine->inbox.lock);
    return &engine->inbox;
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
    if (!letter || !take_credit(link, letter)) {
        mr_letter_free(letter);
        return false;
    }
    letter->sender = mr_peer_ref(link->peer);
    letter->link_id = link->id;
    struct mr_inbox *inbox = lock_inbox(link->peer->engine);
    file(inbox, link, letter);
    pthread_mutex_unlock(&inbox->lock);
    return true;
}

/* Needs the lock. Puts it before `place` in the tray's `receivers`. */
static void enlist(struct mr_tray *tray, struct mr_list *place, struct mr_transfer *receiver)
{
    if (tray->inbox->ended) {
        fail(receiver, tray->inbox->ended);
        return;
    }
    receiver->tray = tray;
    mr_list_append(place, &receiver->node);
    if (receiver->deadline != MR_NEVER)
        mr_deadlines_add(receiver->engine, receiver, receiver->deadline);
}

void mr_inbox_receive(struct mr_transfer *transfer, struct mr_address address, char *buffer,
                      uint64_t capacity)
{
    transfer->buffer = buffer;
    transfer->capacity = capacity;
    struct mr_inbox *inbox = lock_inbox(transfer->engine);
    struct mr_tray *tray = open_tray(inbox, address);
    enlist(tray, &tray->receivers, transfer);
    serve(tray);
    pthread_mutex_unlock(&inbox->lock);
}

void mr_inbox_take_notifications(struct mr_inbox *inbox, struct mr_list *letters)
{
    mr_list_init(letters);
    pthread_mutex_lock(&inbox->lock);
    struct mr_tray *tray = open_tray(inbox, (struct mr_address){.kind = MR_LETTER_NOTIFICATION});
    MR_LIST_EACH (struct mr_letter, letter, &tray->letters, node)
        mr_list_append(letters, &take(tray, letter)->node);
    while (!mr_list_is_empty(letters) && !mr_list_is_empty(&tray->served))
        settle_oldest(tray);
    serve(tray);
    pthread_mutex_unlock(&inbox->lock);
}

void mr_inbox_keep(struct mr_transfer *transfer)
{
    struct mr_inbox *inbox = lock_inbox(transfer->engine);
    struct mr_tray *tray = transfer->tray;
    while (mr_list_is_linked(&transfer->node))
        settle_oldest(tray);
    if (!transfer->claims)
        drop_payload(transfer);
    if (tray)
        serve(tray);
    pthread_mutex_unlock(&inbox->lock);
}

/* Needs the lock. False unless it was waiting, or its letter was only reserved. */
static bool withdraw(struct mr_transfer *receiver, const struct mr_error *error)
{
    struct mr_tray *tray = receiver->tray;
    if (!mr_list_is_linked(&receiver->node))
        return false;
    fail(receiver, error);
    serve(tray);
    return true;
}

static const struct mr_error cancelled = {
    MR_CANCELLED, "the wait was cancelled, and has taken nothing from the sender"};

bool mr_inbox_cancel(struct mr_transfer *transfer)
{
    struct mr_inbox *inbox = lock_inbox(transfer->engine);
    bool is_in_time = withdraw(transfer, &cancelled);
    pthread_mutex_unlock(&inbox->lock);
    return is_in_time;
}

/* Needs the lock. The receivers that were served since then move up. */
static void give_back(struct mr_tray *tray, struct mr_transfer *receiver)
{
    mr_list_append(place_in(&tray->reserved, receiver->letter), &receiver->letter->node);
    receiver->letter = NULL;
    fail(receiver, &cancelled);
}

void mr_inbox_discard(struct mr_transfer *transfer)
{
    struct mr_inbox *inbox = lock_inbox(transfer->engine);
    if (!withdraw(transfer, &cancelled) && transfer->letter) {
        struct mr_tray *tray = transfer->tray = open_tray(inbox, address_of(transfer->letter));
        give_back(tray, transfer);
        serve(tray);
    }
    pthread_mutex_unlock(&inbox->lock);
}

static bool is_void(const struct mr_letter *letter)
{
    return letter->is_recalled || mr_now() >= letter->envelope.expires;
}

bool mr_inbox_end_claim(struct mr_transfer *transfer, enum mr_claim_end how,
                        struct mr_transfer *successor)
{
    struct mr_inbox *inbox = lock_inbox(transfer->engine);
    struct mr_tray *tray = transfer->tray;
    bool applies = tray && transfer->letter && (how != MR_CLAIM_NEXT || is_void(transfer->letter));
    if (applies) {
        if (how == MR_CLAIM_GIVE_BACK || (how == MR_CLAIM_DROP && tray->claimant == transfer))
            give_back(tray, transfer);
        leave_tray(transfer);
        if (how == MR_CLAIM_KEEP && !inbox->ended) {
            tray->last_claimant = transfer;
            transfer->tray = tray;
        } else {
            drop_payload(transfer);
        }
        if (how == MR_CLAIM_NEXT) {
            successor->buffer = transfer->buffer;
            successor->capacity = transfer->capacity;
            enlist(tray, tray->receivers.next, successor);
        }
        serve(tray);
    }
    pthread_mutex_unlock(&inbox->lock);
    return applies;
}

void mr_inbox_expire(struct mr_transfer *transfer)
{
    struct mr_inbox *inbox = lock_inbox(transfer->engine);
    if (!mr_transfer_is_done(transfer)) {
        const char *sender = transfer->tray->sender;
        struct mr_error error;
        mr_fail(&error, MR_TIMED_OUT, "nothing came from %s%s%s within the timeout",
                *sender ? "peer '" : "any peer", sender, *sender ? "'" : "");
        withdraw(transfer, &error);
    }
    pthread_mutex_unlock(&inbox->lock);
}

bool mr_inbox_is_awaited(struct mr_inbox *inbox, const char *sender)
{
    bool is_awaited = false;
    pthread_mutex_lock(&inbox->lock);
    MR_LIST_EACH (struct mr_tray, tray, &inbox->trays, node)
        is_awaited |= !mr_list_is_empty(&tray->receivers) && !strcmp(tray->sender, sender);
    pthread_mutex_unlock(&inbox->lock);
    return is_awaited;
}

static void fail_receivers(struct mr_tray *tray, const struct mr_error *error)
{
    struct mr_list *letter = tray->letters.next;
    MR_LIST_EACH (struct mr_transfer, receiver, &tray->receivers, node) {
        if (letter == &tray->letters)
            fail(receiver, error);
        else
            letter = letter->next;
    }
    serve(tray);
}

void mr_inbox_fail_receivers(struct mr_inbox *inbox, const char *sender,
                             const struct mr_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    MR_LIST_EACH (struct mr_tray, tray, &inbox->trays, node)
        if (!strcmp(tray->sender, sender))
            fail_receivers(tray, error);
    pthread_mutex_unlock(&inbox->lock);
}

void mr_inbox_end(struct mr_inbox *inbox, const struct mr_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    if (!inbox->ended)
        inbox->ended = mr_alloc_copy(error, sizeof *error);
    MR_LIST_EACH (struct mr_tray, tray, &inbox->trays, node) {
        while (!mr_list_is_empty(&tray->served)) /* so that no buffer is written later */
            settle_oldest(tray);
        if (tray->last_claimant)
            leave_tray(tray->last_claimant);
        while (!mr_list_is_empty(&tray->letters))
            mr_letter_free(take(tray, FIRST(&tray->letters, mr_letter)));
        fail_receivers(tray, error);
    }
    pthread_mutex_unlock(&inbox->lock);
}
