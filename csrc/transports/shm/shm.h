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

#include "transports/shm/fd_passing.h"
#include "transports/shm/link.h"

/* A link is set up in three steps, which are those of fd_passing.h. */

/* Makes the link and listens under `name`. It sets `*link` even on failure, and the caller must
 * then close it. */
bool mesh_shm_link_new(struct mesh_peer *peer, const char *name, struct mesh_shm_link **link,
                       struct mesh_error *error);

/* Sends the link's descriptors, and the agent's two, to the peer that listens under `name`. */
bool mesh_shm_link_send(struct mesh_shm_link *link, const char *name, const char *token,
                        int liveness, int arena, struct mesh_error *error);

/* Receives the peer's descriptors and adds the lanes. If the test of CMA fails, the link does
 * without it, and `*probe_error` is the errno value. */
bool mesh_shm_link_join(struct mesh_shm_link *link, const char *token, bool is_dialler,
                        int *probe_error, struct mesh_error *error);
