/* Waiting for a transfer. The waiting thread drives the transfer's lanes itself, which saves two
 * thread wake-ups.
 *
 * It borrows the lanes from the progress threads, and keeps them between calls for as long as it
 * makes blocking calls back to back. A progress thread reclaims a lane that is no longer
 * touched. In the same way it polls a control socket for an active message or an ack, but only
 * within one call (link/dialogue.h has the exception). */
#pragma once

#include "link/transfer.h"

/* Lets a caller release the GIL, but only if the call turns out to be a long one. */
struct mesh_caller {
    void (*will_block)(struct mesh_caller *caller); /* It may be called more than once. */
};

/* Drives the transfer's lanes, then sleeps. It may return early, with the transfer not done. */
void mesh_transfer_wait(struct mesh_transfer *transfer, uint64_t timeout,
                        struct mesh_caller *caller);

/* Records the time that a submitting thread has spent in the engine. */
void mesh_caller_note_call(uint64_t began_at, uint64_t ended_at);

/* Says that the caller will not drive the transfer, so that the progress threads take its lanes
 * back. */
void mesh_transfer_leave_lanes(struct mesh_transfer *transfer);
/* The same, for a transfer whose end somebody wants to hear of. */
void mesh_transfer_leave_unattended(struct mesh_transfer *transfer);

/* Asks for a MESH_EVENT_DONE that carries the transfer's address. Returns false if the transfer is
 * done already. */
bool mesh_transfer_watch(struct mesh_transfer *transfer);
/* The same, but the transfer's end goes to the join queue. */
bool mesh_transfer_watch_for_join(struct mesh_transfer *transfer);
