/* Passes a link's descriptors to its other end, with a message on the Unix control socket. Neither
 * function blocks. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

#include "base/error.h"

enum { MESH_SHM_GUARD, MESH_SHM_DOORBELL, MESH_SHM_LIVENESS, MESH_SHM_ARENA, MESH_SHM_FDS };

/* Sends the whole message or nothing, since it is short and the socket is empty. */
bool mesh_fds_send(int socket, const char *message, size_t length, const int fds[MESH_SHM_FDS],
                   struct mesh_error *error);

/* Copies the descriptors of the first waiting message that has any, and reads nothing. The caller
 * owns them. If any is missing, it returns false and keeps none. */
bool mesh_fds_peek(int socket, int fds[MESH_SHM_FDS], struct mesh_error *error);

/* Returns the pid at the other end, or 0 if our namespace cannot see it. */
pid_t mesh_fds_sender(int socket);
