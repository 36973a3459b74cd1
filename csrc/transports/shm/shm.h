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

/* Sets `*link` even on failure, and the caller must then close it. */
bool mesh_shm_link_new(struct mesh_peer *peer, struct mesh_shm_link **link,
                       struct mesh_error *error);

/* Sends the link's descriptors and the agent's two, with a message on the control socket. After a
 * failure, errno says why, and the caller may try again. */
bool mesh_shm_link_send(struct mesh_shm_link *link, int socket, const char *message, size_t length,
                        int liveness, int arena, struct mesh_error *error);

/* Takes the peer's descriptors from the next message on the control socket, and adds the lanes. If
 * the test of CMA fails, the link does without it, and `*probe_error` is the errno value. */
bool mesh_shm_link_join(struct mesh_shm_link *link, int socket, int *probe_error,
                        struct mesh_error *error);

/* Whether the link is closed, and the peer has no CUDA IPC mapping of our memory through it. */
bool mesh_shm_link_is_unmapped(struct mesh_shm_link *link);
