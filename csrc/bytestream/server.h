/* The target's lane over a pipe. It serves the peer's requests, and trusts nothing that it reads:
 * each request is checked whole before any of its bytes move. */
#pragma once

#include "bytestream/pipe.h"
#include "link/lane.h"

/* Takes over the pipe in any case, and returns null if memory is out. */
struct mesh_lane *mesh_bytestream_server(struct mesh_pipe *pipe, struct mesh_error *error);
