/* A NIC goes on serving the old pages of GPU memory that its owner has remapped, and the owner sees
 * no one-sided access. So a transfer that has used remappable memory asks its owner, after the last
 * byte, whether that memory is still the one that was registered. Old pages never come back, so
 * memory that is intact then was intact throughout.
 *
 * The question names the pages that the transfer touched. Until the answer, the transfer is in its
 * peer's `answer_waiting`, so a cancel, a deadline or the failure of the link ends it at once. */
#pragma once

#include "link/link.h"

struct mesh_transfer;

struct mesh_remap_question {
    uint64_t serial;
    struct mesh_remap_range {
        uint64_t region, offset, length;
    } ranges[];
};

struct mesh_remap_answer {
    uint64_t serial, is_intact;
};

/* These two need the peer's lock. The first fails the transfer if its local memory has been
 * remapped, and otherwise asks, if the plan needs that. It must precede the release of the plan's
 * regions, which lets their owner forget them. */
void mesh_remap_check_ask(struct mesh_transfer *transfer);
/* Whether a transfer that has asked still waits. It stops when it has failed. */
bool mesh_remap_check_must_wait(struct mesh_transfer *transfer);

/* The owner's side. Returns false if the question is malformed. */
bool mesh_remap_check_answer(struct mesh_link *link, const struct mesh_frame *question);
void mesh_remap_check_note_answer(struct mesh_link *link, struct mesh_remap_answer answer);
