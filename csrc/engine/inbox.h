/* Letters that have arrived, and the transfers that wait for one. Letters outlast their link.
 *
 * A receiver is done as soon as a letter is reserved for it, but which one it gets is settled only
 * when the program looks. Until then an earlier receiver can be cancelled, and the later ones move
 * up.
 *
 * Any thread may call these, holding no peer's lock: the inbox's own comes before those. */
#pragma once

#include "engine/receive_queue.h"

struct mesh_inbox {
    pthread_mutex_t lock; /* guards everything here, and every receive in `queues` */
    struct mesh_receive_queues queues;
    uint64_t unread_limit;           /* the most that `queues.unread` may reach for each kind */
    uint64_t refused;                /* the number of messages refused for that limit */
    bool is_refusing[MESH_AM_KINDS]; /* The agent has been told that this kind is being refused. */
};

void mesh_inbox_init(struct mesh_inbox *inbox);
void mesh_inbox_free(struct mesh_inbox *inbox);
/* Fails every receiver, now and later, and drops the letters. */
void mesh_inbox_end(struct mesh_inbox *inbox, const struct mesh_error *error);

/* Makes a transfer of mesh_transfer_new_peerless wait for the next letter, until its deadline. A
 * message's payload is also copied to `buffer`. One too large for it fails the transfer, and stays.
 *
 * A transfer that `claims` has more to do once it has its letter, and may yet give that back. So no
 * later receiver is served until mesh_inbox_end_claim. */
void mesh_inbox_receive(struct mesh_transfer *transfer, struct mesh_match_key key, char *buffer,
                        uint64_t capacity);
/* Makes `letters` a list of those that have arrived, which the caller frees. */
void mesh_inbox_take_notifications(struct mesh_inbox *inbox, struct mesh_list *ams);

/* Every receiver needs one of these three before it is freed. Until then its outcome may change. */

/* For a receiver that is done: its letter is its own, and so are those of the earlier receivers. */
void mesh_inbox_commit(struct mesh_transfer *transfer);
/* Ends a receiver that is waiting or whose letter is only reserved. False if it is too late. */
bool mesh_inbox_cancel(struct mesh_transfer *transfer);
/* The same for one that nobody will look at, so its letter goes back however late it is. */
void mesh_inbox_discard(struct mesh_transfer *transfer);

enum mesh_claim_end {
    MESH_CLAIM_KEEP, /* it can still give the letter back, until a later receiver is kept */
    MESH_CLAIM_GIVE_BACK,
    MESH_CLAIM_NEXT, /* if the letter is recalled or has expired, `successor` is first to be served
                      */
    MESH_CLAIM_DROP, /* before it is freed: gives back a letter that it has not said that it keeps
                      */
};

/* For a claimant that has been kept. False, and nothing changes, if `how` does not apply. */
bool mesh_inbox_end_claim(struct mesh_transfer *transfer, enum mesh_claim_end how,
                          struct mesh_transfer *successor);

void mesh_inbox_expire(struct mesh_transfer *transfer);
bool mesh_inbox_is_awaited(struct mesh_inbox *inbox, const char *sender);
/* Spares as many as there are letters for. */
void mesh_inbox_fail_receives(struct mesh_inbox *inbox, const char *sender,
                              const struct mesh_error *error);
