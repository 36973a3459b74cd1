/* The entry point of every read, write and outgoing active message. */
#pragma once

#include "engine/wait.h"

/* Moves a tiny transfer at once if the transport can, and otherwise queues it and starts its lanes.
 * This never waits for the peer. On failure nothing has moved. */
bool mesh_transfer_start(struct mesh_transfer *transfer, struct mesh_peer *peer,
                         struct mesh_caller *caller, struct mesh_error *error);
