/* The local transport, between processes of one user on one host. A transfer takes one of three
 * ways: a direct copy if the target's memory is mapped here, process_vm_readv or process_vm_writev
 * for large pieces, and otherwise a ring that the target serves. Device memory takes the ring
 * unless device.h can copy it. */
#pragma once

#include "transports/shm/link.h"

/* What each end sends the other over their Unix socket. */
enum {
    MESH_SHM_GUARD,
    MESH_SHM_CLIENT_DOORBELL,
    MESH_SHM_SERVER_DOORBELL,
    MESH_SHM_LIVENESS,
    MESH_SHM_ARENA
};
enum { MESH_SHM_FDS = MESH_SHM_ARENA + 1 };

/* Returns the link even on failure, for the caller to close. */
bool mesh_shm_link_new(struct mesh_peer *peer, struct mesh_shm_link **link,
                       struct mesh_error *error);

/* Keeps duplicates of the descriptors. `pid` is the peer's as seen from here, or 0. If the probe of
 * process_vm_readv fails, the link does without it, and `*probe_error` is the errno value. */
bool mesh_shm_link_join(struct mesh_shm_link *link, int socket, const int fds[MESH_SHM_FDS],
                        pid_t pid, int *probe_error, struct mesh_error *error);
