#include "engine/inbox.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/copy.h"
#include "engine/engine.h"
#include "link/link.h"
#include "link/peer.h"

struct mesh_tray {
    struct mesh_list node;
    struct mesh_tray *same_hash;
    uint64_t hash;
    struct mesh_inbox *inbox;

    /* All four are oldest first. `reserved` has one letter for each of `served`. */
    struct mesh_list ams, receivers;
    struct mesh_list reserved, served;
    struct mesh_transfer *claimant;
    struct mesh_transfer *last_claimant; /* while it can still give its letter back */
    uint64_t least_size;                 /* of the letters that a receiver could move up to */

    enum mesh_am_kind kind;
    int64_t ticket;
    char sender[];
};

/* What a message overwrote that a shorter one, were its receiver to move up, would leave alone. */
struct mesh_backup {
    uint64_t offset, length;
    char bytes[];
};

#define FIRST(list, type) MESH_OWNER((list)->next, struct type, node)

void mesh_inbox_init(struct mesh_inbox *inbox)
{
    pthread_mutex_init(&inbox->lock, NULL);
    mesh_list_init(&inbox->trays);
    inbox->unread_limit = UINT64_MAX;
}

/* From here to the public functions, all need the inbox's lock. */

/* Finds or makes it. Follow with `serve`, which also removes an empty one. */
static struct mesh_tray *open_tray(struct mesh_inbox *inbox, struct mesh_address address)
{
    const char *sender = address.kind == MESH_AM_NOTIFICATION ? "" : address.sender;
    int64_t ticket = address.kind == MESH_AM_RNDV_FIN ? address.ticket : 0;
    uint64_t hash = (uint64_t)ticket * MESH_AM_KINDS + address.kind;
    for (const char *at = sender; *at; at++)
        hash = (hash ^ (uint8_t)*at) * UINT64_C(0x100000001b3);
    struct mesh_tray *first = mesh_map_get(&inbox->trays_by_hash, hash);
    for (struct mesh_tray *tray = first; tray; tray = tray->same_hash)
        if (tray->kind == address.kind && tray->ticket == ticket && !strcmp(tray->sender, sender))
            return tray;

    struct mesh_tray *tray = mesh_alloc_zeroed(sizeof *tray + strlen(sender) + 1);
    *tray =
        (struct mesh_tray){.hash = hash, .inbox = inbox, .kind = address.kind, .ticket = ticket};
    strcpy(tray->sender, sender);
    mesh_list_init(&tray->ams);
    mesh_list_init(&tray->receivers);
    mesh_list_init(&tray->reserved);
    mesh_list_init(&tray->served);
    mesh_list_append(&inbox->trays, &tray->node);
    if (first) {
        tray->same_hash = first->same_hash;
        first->same_hash = tray;
    } else {
        mesh_map_add(&inbox->trays_by_hash, hash, tray);
    }
    return tray;
}

static void close_tray(struct mesh_tray *tray)
{
    struct mesh_tray *first = mesh_map_remove(&tray->inbox->trays_by_hash, tray->hash),
                     **link = &first;
    while (*link != tray)
        link = &(*link)->same_hash;
    *link = tray->same_hash;
    if (first)
        mesh_map_add(&tray->inbox->trays_by_hash, tray->hash, first);
    mesh_list_remove(&tray->node);
    free(tray);
}

static struct mesh_address address_of(const struct mesh_am *am)
{
    enum mesh_am_kind kind = (enum mesh_am_kind)am->envelope.kind;
    return (struct mesh_address){kind == MESH_AM_RNDV_CANCEL ? MESH_AM_MESSAGE : kind,
                                 am->sender->alias, am->envelope.number};
}

/* Credit goes back in lumps, but early enough that the largest letter always comes to fit. */
static struct mesh_am *return_credit(struct mesh_am *am)
{
    struct mesh_peer *peer = am->sender;
    uint32_t kind = (uint32_t)am->envelope.kind;
    pthread_mutex_lock(&peer->lock);
    struct mesh_link *link = peer->newest_link;
    if (link && link->id == am->link_id &&
        (link->credit_owed[kind] += mesh_am_cost(am)) >= MESH_AM_WINDOW / 4) {
        struct mesh_credit credit = {kind, link->credit_owed[kind]};
        link->credit_taken[kind] -= credit.bytes;
        link->credit_owed[kind] = 0;
        mesh_control_send(&link->control, MESH_FRAME_CREDIT, &credit, sizeof credit);
    }
    pthread_mutex_unlock(&peer->lock);
    am->link_id = 0;
    return am;
}

/* Where a letter that has come back belongs. That is at the front, or close to it. */
static struct mesh_list *place_in(struct mesh_list *ams, const struct mesh_am *am)
{
    struct mesh_list *place = ams->next;
    while (place != ams && MESH_OWNER(place, struct mesh_am, node)->serial < am->serial)
        place = place->next;
    return place;
}

/* Puts it before `place` in the tray's `letters`. */
static void store(struct mesh_tray *tray, struct mesh_list *place, struct mesh_am *am)
{
    if (tray->inbox->ended || am->is_recalled) {
        mesh_am_free(return_credit(am));
        return;
    }
    tray->inbox->unread[tray->kind] += mesh_am_cost(am);
    mesh_list_append(place, &am->node);
}

static struct mesh_am *take(struct mesh_tray *tray, struct mesh_am *am)
{
    tray->inbox->unread[tray->kind] -= mesh_am_cost(am);
    mesh_list_remove(&am->node);
    return return_credit(am);
}

static void unreserve_last(struct mesh_tray *tray)
{
    struct mesh_am *am = MESH_OWNER(tray->reserved.prev, struct mesh_am, node);
    mesh_list_remove(&am->node);
    am->is_recalled |= tray->kind == MESH_AM_RNDV_FIN; /* nobody else will wait for it */
    store(tray, place_in(&tray->ams, am), am);
}

static void leave_tray(struct mesh_transfer *receiver)
{
    mesh_list_remove(&receiver->node);
    if (receiver->tray && receiver->tray->claimant == receiver)
        receiver->tray->claimant = NULL;
    if (receiver->tray && receiver->tray->last_claimant == receiver)
        receiver->tray->last_claimant = NULL;
    receiver->tray = NULL;
}

static void fail(struct mesh_transfer *receiver, const struct mesh_error *error)
{
    bool was_served = mesh_transfer_is_done(receiver);
    struct mesh_tray *tray = receiver->tray;
    leave_tray(receiver);
    receiver->error = mesh_alloc_copy(error, sizeof *error);
    if (was_served)
        unreserve_last(tray);
    else
        mesh_transfer_finish(receiver);
}

/* False, and the receiver has failed, if it is a message that does not fit. */
static bool copy_in(struct mesh_transfer *receiver, const struct mesh_am *am)
{
    if (am->envelope.kind != MESH_AM_MESSAGE || receiver->copied == am->serial)
        return true;
    if (am->envelope.size > receiver->capacity) {
        struct mesh_error error;
        mesh_fail(&error, MESH_OUT_OF_BOUNDS,
                  "the next message from peer '%s' has %" PRIu64 " bytes, and the buffer only "
                  "%" PRIu64 "; the message is kept, so call recv again with a larger one",
                  am->sender->alias, am->envelope.size, receiver->capacity);
        fail(receiver, &error);
        return false;
    }
    const struct mesh_backup *backup = receiver->backup;
    uint64_t least = receiver->tray->least_size;
    if (backup) {
        memcpy(receiver->buffer + backup->offset, backup->bytes, backup->length);
    } else if (!receiver->copied && am->length > least) {
        receiver->backup = mesh_alloc_zeroed(sizeof *backup + am->length - least);
        *receiver->backup = (struct mesh_backup){least, am->length - least};
        memcpy(receiver->backup->bytes, receiver->buffer + least, am->length - least);
    }
    if (am->length)
        mesh_copy(receiver->buffer, am->payload, am->length);
    receiver->copied = am->serial;
    return true;
}

static void serve(struct mesh_tray *tray)
{
    while (!tray->claimant && !mesh_list_is_empty(&tray->ams) &&
           !mesh_list_is_empty(&tray->receivers)) {
        struct mesh_am *am = FIRST(&tray->ams, mesh_am);
        struct mesh_transfer *receiver = FIRST(&tray->receivers, mesh_transfer);
        if (mesh_list_is_empty(&tray->served))
            tray->least_size =
                tray->last_claimant ? tray->last_claimant->am->envelope.size : UINT64_MAX;
        if (!copy_in(receiver, am))
            continue;
        tray->least_size = MESH_MIN(tray->least_size, am->envelope.size);
        mesh_list_append(&tray->reserved, &take(tray, am)->node);
        mesh_list_remove(&receiver->node);
        mesh_list_append(&tray->served, &receiver->node);
        tray->claimant = receiver->claims ? receiver : NULL;
        mesh_transfer_finish(receiver);
    }
    if (!tray->claimant && !tray->last_claimant && mesh_list_is_empty(&tray->ams) &&
        mesh_list_is_empty(&tray->receivers) && mesh_list_is_empty(&tray->served))
        close_tray(tray);
}

/* Gives the oldest receiver that was served its letter for good. */
static void settle_oldest(struct mesh_tray *tray)
{
    struct mesh_transfer *receiver = FIRST(&tray->served, mesh_transfer);
    struct mesh_am *am = FIRST(&tray->reserved, mesh_am);
    if (!copy_in(receiver, am))
        return;
    mesh_list_remove(&am->node);
    mesh_list_remove(&receiver->node);
    receiver->am = am;
    free(receiver->backup);
    receiver->backup = NULL;
    if (tray->last_claimant)
        leave_tray(tray->last_claimant);
    if (receiver != tray->claimant)
        receiver->tray = NULL;
}

/* A message's buffer has its payload, so the transfer need not keep a second copy alive. */
static void drop_payload(struct mesh_transfer *receiver)
{
    struct mesh_am *am = receiver->am;
    if (!am || am->envelope.kind != MESH_AM_MESSAGE || !am->length)
        return;
    am->length = 0;
    receiver->am = mesh_alloc_copy(am, sizeof *am);
    mesh_list_init(&receiver->am->node);
    free(am);
}

static bool is_recalled_by(const struct mesh_am *am, const struct mesh_am *notice)
{
    return am->sender == notice->sender && am->envelope.number &&
           am->envelope.number == notice->envelope.number;
}

static void recall(struct mesh_tray *tray, const struct mesh_am *notice)
{
    if (tray->claimant) { /* no other receiver takes a ticket */
        struct mesh_am *claimed = tray->claimant->am
                                      ? tray->claimant->am
                                      : MESH_OWNER(tray->reserved.prev, struct mesh_am, node);
        claimed->is_recalled |= is_recalled_by(claimed, notice);
    }
    MESH_LIST_EACH(struct mesh_am, am, &tray->ams, node)
    {
        if (is_recalled_by(am, notice)) {
            mesh_am_free(take(tray, am));
            return;
        }
    }
}

/* A letter that a receiver awaits never counts against the limit, so a full inbox still works. */
static enum mesh_verdict judge(struct mesh_tray *tray, const struct mesh_am *am)
{
    struct mesh_inbox *inbox = tray->inbox;
    uint64_t kind = am->envelope.kind, unread = inbox->unread[kind];
    if (am->envelope.expires != MESH_NEVER && mesh_now() >= am->envelope.expires)
        return MESH_AM_EXPIRED;
    inbox->is_refusing[kind] &= unread > inbox->unread_limit / 2;
    if (kind > MESH_AM_MESSAGE || !mesh_list_is_empty(&tray->receivers) ||
        unread + mesh_am_cost(am) <= inbox->unread_limit)
        return MESH_AM_ACCEPTED;
    inbox->refused++;
    if (!inbox->is_refusing[kind])
        mesh_events_post(&am->sender->engine->events, MESH_EVENT_INBOX_FULL, 0, kind,
                         am->sender->alias, strlen(am->sender->alias));
    inbox->is_refusing[kind] = true;
    return MESH_AM_REFUSED;
}

static void file(struct mesh_inbox *inbox, struct mesh_link *link, struct mesh_am *am)
{
    struct mesh_tray *tray = open_tray(inbox, address_of(am));
    uint64_t kind = am->envelope.kind;
    uint32_t verdict = judge(tray, am);
    /* Before the program can see it, since that may exit the moment it does; and under the inbox's
     * lock, so that whoever hears of the arrival finds it filed. */
    mesh_control_send(&link->control, MESH_FRAME_ARRIVED, &verdict, sizeof verdict);
    am->serial = ++inbox->arrivals;
    if (kind == MESH_AM_RNDV_CANCEL)
        recall(tray, am);
    /* A sender waits for a receipt from before its ticket leaves, or never will. */
    if (verdict != MESH_AM_ACCEPTED || kind == MESH_AM_RNDV_CANCEL ||
        (kind == MESH_AM_RNDV_FIN && mesh_list_is_empty(&tray->receivers)))
        mesh_am_free(return_credit(am));
    else
        store(tray, &tray->ams, am);
    serve(tray);
}

static bool is_well_formed(struct mesh_am_header envelope, uint32_t length)
{
    bool is_ticket = envelope.kind == MESH_AM_MESSAGE && envelope.number;
    return envelope.kind < MESH_AM_KINDS && length <= MESH_MAX_PAYLOAD &&
           (is_ticket ? !length : envelope.size == length);
}

static bool take_credit(struct mesh_link *link, const struct mesh_am *am)
{
    uint32_t *taken = &link->credit_taken[am->envelope.kind];
    pthread_mutex_lock(&link->peer->lock);
    bool fits = (*taken += mesh_am_cost(am)) <= MESH_AM_WINDOW;
    pthread_mutex_unlock(&link->peer->lock);
    return fits;
}

static struct mesh_inbox *lock_inbox(struct mesh_engine *engine)
{
    pthread_mutex_lock(&engine->inbox.lock);
    return &engine->inbox;
}

bool mesh_inbox_deliver(struct mesh_link *link, const char *body, uint32_t length)
{
    struct mesh_am_header envelope;
    if (length < sizeof envelope)
        return false;
    memcpy(&envelope, body, sizeof envelope);
    length -= sizeof envelope;
    struct mesh_am *am = is_well_formed(envelope, length)
                             ? mesh_am_new(envelope, body + sizeof envelope, length)
                             : NULL;
    if (!am || !take_credit(link, am)) {
        mesh_am_free(am);
        return false;
    }
    am->sender = mesh_peer_ref(link->peer);
    am->link_id = link->id;
    struct mesh_inbox *inbox = lock_inbox(link->peer->engine);
    file(inbox, link, am);
    pthread_mutex_unlock(&inbox->lock);
    return true;
}

/* Needs the lock. Puts it before `place` in the tray's `receivers`. */
static void enlist(struct mesh_tray *tray, struct mesh_list *place, struct mesh_transfer *receiver)
{
    if (tray->inbox->ended) {
        fail(receiver, tray->inbox->ended);
        return;
    }
    receiver->tray = tray;
    mesh_list_append(place, &receiver->node);
    if (receiver->deadline != MESH_NEVER)
        mesh_deadlines_add(receiver->engine, receiver, receiver->deadline);
}

void mesh_inbox_receive(struct mesh_transfer *transfer, struct mesh_address address, char *buffer,
                        uint64_t capacity)
{
    transfer->buffer = buffer;
    transfer->capacity = capacity;
    struct mesh_inbox *inbox = lock_inbox(transfer->engine);
    struct mesh_tray *tray = open_tray(inbox, address);
    enlist(tray, &tray->receivers, transfer);
    serve(tray);
    pthread_mutex_unlock(&inbox->lock);
}

void mesh_inbox_take_notifications(struct mesh_inbox *inbox, struct mesh_list *ams)
{
    mesh_list_init(ams);
    pthread_mutex_lock(&inbox->lock);
    struct mesh_tray *tray = open_tray(inbox, (struct mesh_address){.kind = MESH_AM_NOTIFICATION});
    MESH_LIST_EACH(struct mesh_am, am, &tray->ams, node)
    mesh_list_append(ams, &take(tray, am)->node);
    while (!mesh_list_is_empty(ams) && !mesh_list_is_empty(&tray->served))
        settle_oldest(tray);
    serve(tray);
    pthread_mutex_unlock(&inbox->lock);
}

void mesh_inbox_keep(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->engine);
    struct mesh_tray *tray = transfer->tray;
    while (mesh_list_is_linked(&transfer->node))
        settle_oldest(tray);
    if (!transfer->claims)
        drop_payload(transfer);
    if (tray)
        serve(tray);
    pthread_mutex_unlock(&inbox->lock);
}

/* Needs the lock. False unless it was waiting, or its letter was only reserved. */
static bool withdraw(struct mesh_transfer *receiver, const struct mesh_error *error)
{
    struct mesh_tray *tray = receiver->tray;
    if (!mesh_list_is_linked(&receiver->node))
        return false;
    fail(receiver, error);
    serve(tray);
    return true;
}

static const struct mesh_error cancelled = {
    MESH_CANCELLED, "the wait was cancelled, and has taken nothing from the sender"};

bool mesh_inbox_cancel(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->engine);
    bool is_in_time = withdraw(transfer, &cancelled);
    pthread_mutex_unlock(&inbox->lock);
    return is_in_time;
}

/* Needs the lock. The receivers that were served since then move up. */
static void give_back(struct mesh_tray *tray, struct mesh_transfer *receiver)
{
    mesh_list_append(place_in(&tray->reserved, receiver->am), &receiver->am->node);
    receiver->am = NULL;
    fail(receiver, &cancelled);
}

void mesh_inbox_discard(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->engine);
    if (!withdraw(transfer, &cancelled) && transfer->am) {
        struct mesh_tray *tray = transfer->tray = open_tray(inbox, address_of(transfer->am));
        give_back(tray, transfer);
        serve(tray);
    }
    pthread_mutex_unlock(&inbox->lock);
}

static bool is_void(const struct mesh_am *am)
{
    return am->is_recalled || mesh_now() >= am->envelope.expires;
}

bool mesh_inbox_end_claim(struct mesh_transfer *transfer, enum mesh_claim_end how,
                          struct mesh_transfer *successor)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->engine);
    struct mesh_tray *tray = transfer->tray;
    bool applies = tray && transfer->am && (how != MESH_CLAIM_NEXT || is_void(transfer->am));
    if (applies) {
        if (how == MESH_CLAIM_GIVE_BACK || (how == MESH_CLAIM_DROP && tray->claimant == transfer))
            give_back(tray, transfer);
        leave_tray(transfer);
        if (how == MESH_CLAIM_KEEP && !inbox->ended) {
            tray->last_claimant = transfer;
            transfer->tray = tray;
        } else {
            drop_payload(transfer);
        }
        if (how == MESH_CLAIM_NEXT) {
            successor->buffer = transfer->buffer;
            successor->capacity = transfer->capacity;
            enlist(tray, tray->receivers.next, successor);
        }
        serve(tray);
    }
    pthread_mutex_unlock(&inbox->lock);
    return applies;
}

void mesh_inbox_expire(struct mesh_transfer *transfer)
{
    struct mesh_inbox *inbox = lock_inbox(transfer->engine);
    if (!mesh_transfer_is_done(transfer)) {
        const char *sender = transfer->tray->sender;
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
    MESH_LIST_EACH(struct mesh_tray, tray, &inbox->trays, node)
    is_awaited |= !mesh_list_is_empty(&tray->receivers) && !strcmp(tray->sender, sender);
    pthread_mutex_unlock(&inbox->lock);
    return is_awaited;
}

static void fail_receivers(struct mesh_tray *tray, const struct mesh_error *error)
{
    struct mesh_list *am = tray->ams.next;
    MESH_LIST_EACH(struct mesh_transfer, receiver, &tray->receivers, node)
    {
        if (am == &tray->ams)
            fail(receiver, error);
        else
            am = am->next;
    }
    serve(tray);
}

void mesh_inbox_fail_receivers(struct mesh_inbox *inbox, const char *sender,
                               const struct mesh_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    MESH_LIST_EACH(struct mesh_tray, tray, &inbox->trays, node)
    if (!strcmp(tray->sender, sender))
        fail_receivers(tray, error);
    pthread_mutex_unlock(&inbox->lock);
}

void mesh_inbox_end(struct mesh_inbox *inbox, const struct mesh_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    if (!inbox->ended)
        inbox->ended = mesh_alloc_copy(error, sizeof *error);
    MESH_LIST_EACH(struct mesh_tray, tray, &inbox->trays, node)
    {
        while (!mesh_list_is_empty(&tray->served)) /* so that no buffer is written later */
            settle_oldest(tray);
        if (tray->last_claimant)
            leave_tray(tray->last_claimant);
        while (!mesh_list_is_empty(&tray->ams))
            mesh_am_free(take(tray, FIRST(&tray->ams, mesh_am)));
        fail_receivers(tray, error);
    }
    pthread_mutex_unlock(&inbox->lock);
}
