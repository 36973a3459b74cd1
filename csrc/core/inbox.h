/* Letters that have arrived, and the transfers that wait for one. Letters outlast their link.
 *
 * A receiver is done as soon as a letter is reserved for it, but which one it gets is settled only
 * when the program looks. Until then an earlier receiver can be cancelled, and the later ones move
 * up.
 *
 * Any thread may call these, holding no peer's lock: the inbox's own comes before those. */
#pragma once

#include "base/map.h"
#include "core/letter.h"
#include "core/transfer.h"

struct mr_link;

struct mr_inbox {
    pthread_mutex_t lock;
    struct mr_list trays; /* one for each address that has letters or receivers */
    struct mr_map trays_by_hash;
    uint64_t arrivals;
    uint64_t unread[MR_LETTER_KINDS], unread_limit; /* the cost of letters that nobody awaits */
    uint64_t refused;
    bool is_refusing[MR_LETTER_KINDS]; /* and the agent has been told */
    struct mr_error *ended;            /* why nothing more will arrive */
};

/* Which letters a receiver takes. Only receipts are told apart by `ticket`. */
struct mr_address {
    enum mr_letter_kind kind;
    const char *sender; /* an alias; ignored for notifications, which come from anyone */
    int64_t ticket;
};

void mr_inbox_init(struct mr_inbox *inbox);
/* Fails every receiver, now and later, and drops the letters. */
void mr_inbox_end(struct mr_inbox *inbox, const struct mr_error *error);

/* The monitor's. False if the frame is malformed, or exceeds the sender's credit. */
bool mr_inbox_deliver(struct mr_link *link, const char *body, uint32_t length);

/* Makes a transfer of mr_transfer_new_idle wait for the next letter, until its deadline. A
 * message's payload is also copied to `buffer`. One too large for it fails the transfer, and stays.
 *
 * A transfer that `claims` has more to do once it has its letter, and may yet give that back. So no
 * later receiver is served until mr_inbox_end_claim. */
void mr_inbox_receive(struct mr_transfer *transfer, struct mr_address address, char *buffer,
                      uint64_t capacity);
/* Makes `letters` a list of those that have arrived, which the caller frees. */
void mr_inbox_take_notifications(struct mr_inbox *inbox, struct mr_list *letters);

/* Every receiver needs one of these three before it is freed. Until then its outcome may change. */

/* For a receiver that is done: its letter is its own, and so are those of the earlier receivers. */
void mr_inbox_keep(struct mr_transfer *transfer);
/* Ends a receiver that is waiting or whose letter is only reserved. False if it is too late. */
bool mr_inbox_cancel(struct mr_transfer *transfer);
/* The same for one that nobody will look at, so its letter goes back however late it is. */
void mr_inbox_discard(struct mr_transfer *transfer);

enum mr_claim_end {
    MR_CLAIM_KEEP, /* it can still give the letter back, until a later receiver is kept */
    MR_CLAIM_GIVE_BACK,
    MR_CLAIM_NEXT, /* if the letter is recalled or has expired, `successor` is first to be served */
    MR_CLAIM_DROP, /* before it is freed: gives back a letter that it has not said that it keeps */
};

/* For a claimant that has been kept. False, and nothing changes, if `how` does not apply. */
bool mr_inbox_end_claim(struct mr_transfer *transfer, enum mr_claim_end how,
                        struct mr_transfer *successor);

void mr_inbox_expire(struct mr_transfer *transfer);
bool mr_inbox_is_awaited(struct mr_inbox *inbox, const char *sender);
/* Spares as many as there are letters for. */
void mr_inbox_fail_receivers(struct mr_inbox *inbox, const char *sender,
                             const struct mr_error *error);
