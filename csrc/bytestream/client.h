/* The initiator's lane over a pipe. It sends a request for each slice, and receives the reply. */
#pragma once

#include "bytestream/pipe.h"
#include "link/lane.h"

/* Takes over the pipe in any case, and returns null if memory is out. The caller must still set the
 * lane's `queues`, `by_caller`, `depth`, `window` and `slice_bytes`. */
struct mesh_lane *mesh_bytestream_client(struct mesh_pipe *pipe, uint32_t slice_pieces,
                                         struct mesh_error *error);
