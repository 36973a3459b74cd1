/* Passes a link's descriptors between its two ends, over abstract Unix sockets.
 *
 * Each end listens, then sends to the other's listener, and then receives. The caller makes sure
 * that the other end has finished each step before this end takes the next, so no call blocks. A
 * `token` is a secret of the two ends, which tells the peer from other processes of the same user.
 * The caller owns every descriptor that these functions return. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

enum {
    MESH_SHM_GUARD,
    MESH_SHM_CLIENT_DOORBELL,
    MESH_SHM_SERVER_DOORBELL,
    MESH_SHM_LIVENESS,
    MESH_SHM_ARENA,
    MESH_SHM_FDS,
};

enum { MESH_SHM_TOKEN_BYTES = 32 };

/* Returns the listening socket, or -1. */
int mesh_fds_listen(const char *name, struct mesh_error *error);

/* Returns the connected socket, or -1. */
int mesh_fds_send(const char *name, const char *token, const int fds[MESH_SHM_FDS],
                  struct mesh_error *error);

/* Returns the accepted socket, or -1. `*pid` is the sender's, or 0 if our namespace cannot see it.
 */
int mesh_fds_receive(int listener, const char *token, int fds[MESH_SHM_FDS], pid_t *pid,
                     struct mesh_error *error);
