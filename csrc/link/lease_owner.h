/* The owner's end of lease_protocol.h: it answers questions, and keeps track of the writes that it
 * has admitted until none of their bytes can land. Only the monitor thread may use it. */
#pragma once

#include "base/list.h"
#include "link/lease_protocol.h"

struct mesh_link;

enum { MESH_MAX_ADMITTED_WRITES = 1 << 20 }; /* on one link */

struct mesh_lease_owner {
    struct mesh_list writes;
    uint64_t recall_time; /* A peer that takes longer to stop a recalled write loses its link. */
    uint64_t reviews_at;  /* when mesh_lease_owner_review is next due */
};

void mesh_lease_owner_init(struct mesh_lease_owner *owner, uint64_t timeout);
/* Returns false if the frame is invalid. */
bool mesh_lease_owner_answer(struct mesh_lease_owner *owner, struct mesh_link *link,
                             struct mesh_lease_question question);
/* Recalls the writes whose lease has ended, fails the links of those that do not stop, and forgets
 * those whose link is quiesced. Call it after a link has closed or a lease's end has moved. */
void mesh_lease_owner_review(struct mesh_lease_owner *owner, uint64_t now);
/* Every link must be closed. A write that can land even so stays counted in its lease for good. */
void mesh_lease_owner_stop(struct mesh_lease_owner *owner);
