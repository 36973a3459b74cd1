/* A lane on one queue pair. It turns each slice into one chain of work requests, of which only the
 * last is signalled. */
#pragma once

#include "link/lane.h"
#include "transports/rdma/queue_pair.h"

/* Takes over the queue pair. The caller sets the lane's queues. */
struct mesh_lane *mesh_rdma_lane(struct mesh_rdma_queue_pair *pair, unsigned rail);
