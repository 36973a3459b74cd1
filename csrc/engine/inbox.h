/* The inbox holds the active messages that have arrived, which outlast their link, and the receives
 * that wait for one. A receive goes through these states:
 *
 * - Waiting: no message has come for it.
 * - Matched: a message is reserved for it, and it counts as done. If an earlier receive is
 *   cancelled now, the later ones move up, and so get other messages.
 * - Committed: the program has looked at it, so its message is final.
 *
 * Any thread may call these functions. It must not hold a peer's lock, which comes after the
 * inbox's. */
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
/* Fails every receive, now and later, and drops the messages. */
void mesh_inbox_end(struct mesh_inbox *inbox, const struct mesh_error *error);

/* Makes a transfer from mesh_transfer_new_peerless wait for the next matching message, until its
 * deadline. The payload of a MESH_AM_MESSAGE is also copied to `buffer`. A message that is too
 * large for the buffer fails the receive, and stays in the inbox.
 *
 * A receive that `claims` has more to do once it has its message, such as fetching the bytes of an
 * RTS, and may yet give the message back. So no later receive is matched until
 * mesh_inbox_end_claim. */
void mesh_inbox_receive(struct mesh_transfer *transfer, struct mesh_match_key key, char *buffer,
                        uint64_t capacity);
/* Makes `ams` a list of the notifications that have arrived. The caller frees them. */
void mesh_inbox_take_notifications(struct mesh_inbox *inbox, struct mesh_list *ams);

/* Every receive needs one of the next three calls before it is freed. Until then its outcome may
 * change. */

/* Commits a receive that is done, and all the earlier receives of its queue. */
void mesh_inbox_commit(struct mesh_transfer *transfer);
/* Cancels a receive that is waiting or matched. Returns false if it is too late for that. */
bool mesh_inbox_cancel(struct mesh_transfer *transfer);
/* Cancels a receive that nobody will look at. Its message goes back even if it was committed. */
void mesh_inbox_discard(struct mesh_transfer *transfer);

enum mesh_claim_end {
    MESH_CLAIM_KEEP, /* It keeps the message, but may give it back until a later receive commits. */
    MESH_CLAIM_GIVE_BACK,
    /* If the message is cancelled or has expired, `successor` gets the next one. */
    MESH_CLAIM_NEXT,
    MESH_CLAIM_DROP, /* It is about to be freed. The message goes back unless KEEP came first. */
};

/* Ends the claim of a committed receive. Returns false, and changes nothing, if `how` does not
 * apply. */
bool mesh_inbox_end_claim(struct mesh_transfer *transfer, enum mesh_claim_end how,
                          struct mesh_transfer *successor);

void mesh_inbox_expire(struct mesh_transfer *transfer);
bool mesh_inbox_is_awaited(struct mesh_inbox *inbox, const char *sender);
/* Fails the receives that wait for `sender`, except for as many as there are unread messages. */
void mesh_inbox_fail_receives(struct mesh_inbox *inbox, const char *sender,
                              const struct mesh_error *error);
