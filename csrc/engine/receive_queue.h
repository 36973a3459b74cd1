/* Matches active messages with the receives that wait for them. There is one receive queue for each
 * match key. Everything here needs the inbox's lock, and inbox.h describes a receive's states. */
#pragma once

#include "base/map.h"
#include "link/am.h"
#include "link/transfer.h"

/* Says which messages a receive takes. `rts_id` matters only for MESH_AM_RNDV_FIN. */
struct mesh_match_key {
    enum mesh_am_kind kind;
    const char *sender; /* an alias; ignored for notifications, which come from anyone */
    int64_t rts_id;
};

struct mesh_receive_queues {
    struct mesh_list all; /* a queue for each key that has messages or receives */
    struct mesh_map by_hash;
    uint64_t arrivals;              /* the serial number of the latest message */
    uint64_t unread[MESH_AM_KINDS]; /* the cost of the messages that no receive awaits */
    struct mesh_error *ended;       /* why nothing more will arrive, or null */
};

struct mesh_receive_queue {
    struct mesh_list node;
    struct mesh_receive_queue *same_hash;
    uint64_t hash;
    struct mesh_receive_queues *table;

    /* All four lists are oldest first. `ams` are unread messages and `receives` are waiting.
     * `reserved` has one message for each receive in `matched`. */
    struct mesh_list ams, receives;
    struct mesh_list reserved, matched;
    /* The receive that has an open claim, which holds back the later ones; or null. */
    struct mesh_transfer *claimant;
    /* The receive whose claim ended with MESH_CLAIM_KEEP, while it can still give its message
     * back. */
    struct mesh_transfer *last_claimant;
    uint64_t least_size; /* the size of the smallest message that a receive could move up to */

    enum mesh_am_kind kind;
    int64_t rts_id;
    char sender[];
};

struct mesh_match_key mesh_match_key_of(const struct mesh_am *am);

/* Finds or makes a queue. Follow this with mesh_receive_queue_match. */
struct mesh_receive_queue *mesh_receive_queue_open(struct mesh_receive_queues *table,
                                                   struct mesh_match_key key);
/* Reserves unread messages for waiting receives, and frees the queue if nothing is left in it. */
void mesh_receive_queue_match(struct mesh_receive_queue *queue);

/* Adds a message before `place` in `ams`, or frees it if it is cancelled or the table has ended. */
void mesh_receive_queue_store(struct mesh_receive_queue *queue, struct mesh_list *place,
                              struct mesh_am *am);
/* Removes an unread message, and returns its credit to its sender. */
struct mesh_am *mesh_receive_queue_take(struct mesh_receive_queue *queue, struct mesh_am *am);

/* Adds a receive before `place` in `receives`, or fails it if the table has ended. */
void mesh_receive_queue_post(struct mesh_receive_queue *queue, struct mesh_list *place,
                             struct mesh_transfer *receive);
/* Gives the oldest matched receive its message for good. */
void mesh_receive_queue_commit_oldest(struct mesh_receive_queue *queue);
/* Fails a committed receive and takes its message back. The receives matched since then move up. */
void mesh_receive_queue_give_back(struct mesh_receive_queue *queue, struct mesh_transfer *receive,
                                  const struct mesh_error *error);

/* Fails a receive that is waiting or only matched. In the second case, later receives move up. */
void mesh_receive_fail(struct mesh_transfer *receive, const struct mesh_error *error);
/* Removes every trace of a receive from its queue, if it is in one. */
void mesh_receive_detach(struct mesh_transfer *receive);
