/* A byte pipe over a queue pair of its own, for GPU memory that a NIC cannot access.
 *
 * Bytes go as SENDs between registered buffers. The receiver returns credit for each buffer that it
 * has emptied, so a slow receiver never causes a receiver-not-ready stall. */
#pragma once

#include "bytestream/pipe.h"
#include "transports/rdma/queue_pair.h"

/* Takes over the queue pair in any case. The other end must not send until this has returned. */
struct mesh_pipe *mesh_rdma_pipe(struct mesh_rdma_queue_pair *pair, struct mesh_error *error);
