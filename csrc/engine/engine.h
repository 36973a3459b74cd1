/* Starts and stops the engine, which is the data plane of one agent: a context, an inbox, the
 * monitor thread and the progress threads. */
#pragma once

#include "link/context.h"

/* `timeout` is how long a peer or a lane may be silent. Returns a reference, or null on failure. */
struct mesh_context *mesh_engine_start(unsigned thread_count, uint64_t timeout, bool polls_busily,
                                       struct mesh_error *error);
/* Closes all links and ends the threads. Pending events can still be taken afterwards. */
void mesh_engine_stop(struct mesh_context *context);
