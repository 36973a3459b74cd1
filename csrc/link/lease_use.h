/* The initiator's end of lease_protocol.h. A transfer that waits for an answer is in its peer's
 * `answer_waiting`, so a cancel, a deadline or the failure of the link ends it at once. */
#pragma once

#include "base/list.h"
#include "link/lease_protocol.h"

struct mesh_link;
struct mesh_transfer;

/* One transfer's use of a lease. It comes from malloc, and the peer's lock guards it. */
struct mesh_lease_use {
    struct mesh_list node; /* in a link's `unended_writes`, once the transfer has let go of it */
    struct mesh_lease_id id;
    enum {
        MESH_LEASE_UNASKED,
        MESH_LEASE_ANNOUNCED, /* It waits for the answer to BEGIN_WRITE. */
        MESH_LEASE_WRITING,
        MESH_LEASE_CONFIRMING, /* It waits for the answer to CHECK or END_WRITE. */
    } stage;
    uint64_t serial, link_id; /* These are set when it first asks. */
};

struct mesh_lease_use *mesh_lease_use_new(struct mesh_lease_id id);

/* These three need the peer's lock. */

/* Asks the owner to admit a write that is ready for the attached link. The answer queues it. */
void mesh_lease_use_announce(struct mesh_transfer *transfer);
/* Call this when a leased transfer has no bytes under way. It returns true if the transfer must now
 * wait for the owner's answer. */
bool mesh_lease_use_must_wait(struct mesh_transfer *transfer);
/* Call this when the link has no abandoned write left. */
void mesh_lease_use_end_abandoned(struct mesh_link *link);

/* Only the monitor thread may call this. It returns false if the frame is invalid. */
bool mesh_lease_use_note_answer(struct mesh_link *link, struct mesh_lease_answer answer);
