/* The shm transport, between processes of one user on one host. Users name it "local". A transfer
 * takes one of three ways:
 *
 * - A direct copy, if the target's memory is in its arena and so is mapped here (copy.h).
 * - Cross-memory attach (CMA), which is process_vm_readv or process_vm_writev, for large pieces
 *   (copy.h).
 * - Otherwise a ring in shared memory, which the target serves (ring.h).
 *
 * GPU memory takes the ring unless gpu.h can copy it. */
#pragma once

#include "transports/shm/link.h"

/* The descriptors that each end sends the other over their Unix socket. */
enum {
    MESH_SHM_GUARD,
    MESH_SHM_CLIENT_DOORBELL,
    MESH_SHM_SERVER_DOORBELL,
    MESH_SHM_LIVENESS,
    MESH_SHM_ARENA,
    MESH_SHM_FDS,
};

/* Sets `*link` even on failure, and the caller must then close it. */
bool mesh_shm_link_new(struct mesh_peer *peer, struct mesh_shm_link **link,
                       struct mesh_error *error);

/* Adds the lanes, and keeps duplicates of the descriptors. `pid` is the peer's as seen from here,
 * or 0. If the test of CMA fails, the link does without it, and `*probe_error` is the errno
 * value. */
bool mesh_shm_link_join(struct mesh_shm_link *link, int socket, const int fds[MESH_SHM_FDS],
                        pid_t pid, int *probe_error, struct mesh_error *error);
