/* Letters on their way to one peer. Each kind leaves in the order of submission, and a letter
 * leaves only once its transfer's bytes have landed. */
#pragma once

#include "link/am.h"
#include "link/control.h"

struct mesh_link;

/* These need the peer's lock. */

/* Sends those that may leave. */
void mesh_outbox_flush(struct mesh_peer *peer);
/* Call it when a transfer has no bytes under way. True: it must now wait for its letter. */
bool mesh_outbox_must_wait(struct mesh_transfer *transfer);
/* For a link that has failed: ends the letters that it has not sent, or parks them if it drained.
 */
void mesh_outbox_detach(struct mesh_link *link, const struct mesh_error *error);
/* For a link that is closed: fails the letters whose fate is unknown. */
void mesh_outbox_close(struct mesh_link *link);

/* The monitor's. False if the frame makes no sense. */
bool mesh_outbox_note_ack(struct mesh_link *link, const struct mesh_frame *frame);
bool mesh_outbox_add_credit(struct mesh_link *link, struct mesh_credit credit);
