/* The sending end of the active-message protocol (am.h). The messages of each kind leave in the
 * order of submission, and each leaves only once the bytes of its transfer have landed. */
#pragma once

#include "link/am.h"

struct mesh_link;

/* These four need the peer's lock. */

/* Sends the messages that may leave. */
void mesh_outbox_flush(struct mesh_peer *peer);
/* Call this when a transfer with an active message has no bytes under way. It returns true if the
 * transfer must now wait for that message to be acknowledged. */
bool mesh_outbox_must_wait(struct mesh_transfer *transfer);
/* Fails the messages that a failed link has not sent, or parks them if the link was draining. */
void mesh_outbox_detach(struct mesh_link *link, const struct mesh_error *error);
/* Fails the messages that a closed link had sent, and that were not acknowledged. */
void mesh_outbox_close(struct mesh_link *link);

/* These two handle frames, so they need the control socket's `receive_lock`. They return false if
 * the frame is invalid. */
bool mesh_outbox_note_ack(struct mesh_link *link, uint32_t ack);
bool mesh_outbox_add_credit(struct mesh_link *link, struct mesh_credit credit);
