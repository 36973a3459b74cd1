/* Letters on their way to one peer. Each kind leaves in the order of submission, and a letter
 * leaves only once its transfer's bytes have landed. */
#pragma once

#include "core/control.h"
#include "core/letter.h"

struct mr_link;

/* These need the peer's lock. */

/* Sends those that may leave. */
void mr_outbox_flush(struct mr_peer *peer);
/* Call it when a transfer has no bytes under way. True: it must now wait for its letter. */
bool mr_outbox_keeps(struct mr_transfer *transfer);
/* For a link that has failed: ends the letters that it has not sent, or parks them if it drained.
 */
void mr_outbox_detach(struct mr_link *link, const struct mr_error *error);
/* For a link that is closed: fails the letters whose fate is unknown. */
void mr_outbox_close(struct mr_link *link);

/* The monitor's. False if the frame makes no sense. */
bool mr_outbox_note_answer(struct mr_link *link, const struct mr_frame *frame);
bool mr_outbox_add_credit(struct mr_link *link, struct mr_credit credit);
