/* A byte pipe over a queue pair of its own, for memory that a NIC cannot access.
 *
 * Bytes go as SENDs between registered buffers. The receiver returns credit for each buffer that it
 * has emptied, so a slow receiver never causes a receiver-not-ready stall. */
#pragma once

#include "bytestream/pipe.h"
#include "link/link.h"
#include "transports/rdma/queue_pair.h"

enum { MESH_RDMA_LEAST_MESSAGE = 512, MESH_RDMA_LARGEST_MESSAGE = 128 * MESH_KIB };

/* Returns the size of the buffers that this process can afford for one more link's pipes. */
uint32_t mesh_rdma_pipe_message_bytes(void);

/* Takes over the queue pair in any case. Both ends must give the same `message_bytes`. The other
 * end must not send until this has returned. */
struct mesh_pipe *mesh_rdma_pipe(struct mesh_link *link, struct mesh_rdma_queue_pair *pair,
                                 uint32_t message_bytes, struct mesh_error *error);
