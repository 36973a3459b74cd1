/* A waiting caller drives its transfer's lanes itself, which saves two thread wake-ups.
 *
 * It borrows them from the progress threads, and keeps them between calls for as long as it makes
 * blocking calls back to back. A progress thread takes back a lane that is no longer touched. */
#pragma once

#include "link/transfer.h"

/* Lets a caller drop an interpreter lock, but only if the call turns out to be a long one. */
struct mesh_caller {
    void (*will_block)(struct mesh_caller *caller); /* may be called more than once */
};

/* Drives the transfer's lanes, then sleeps. May return before the deadline. */
void mesh_transfer_wait(struct mesh_transfer *transfer, uint64_t timeout,
                        struct mesh_caller *caller);

/* Says that the caller will not drive it, so that the progress threads do. */
void mesh_transfer_leave_unattended(struct mesh_transfer *transfer);

/* Asks for an MESH_EVENT_DONE that carries the transfer's address. False if it is done already. */
bool mesh_transfer_watch(struct mesh_transfer *transfer);
