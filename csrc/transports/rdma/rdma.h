/* The rdma transport: one-sided READ and WRITE on reliable-connected queue pairs.
 *
 * A rail is one of our NICs paired with one of the peer's. Each queue pair on it is a lane, and
 * large transfers are striped over all lanes. */
#pragma once

#include "transports/rdma/link.h"
#include "transports/rdma/queue_pair.h"

struct mesh_link *mesh_rdma_link_new(struct mesh_peer *peer);

/* Takes over a probed queue pair, and starts a rail if its two NICs are not yet one. Both ends
 * must add theirs in the same order. `numa_node` is the device's, or -1. */
bool mesh_rdma_link_add(struct mesh_link *link, struct mesh_rdma_queue_pair *pair, int numa_node,
                        const char *remote_name, struct mesh_error *error);

/* Takes over a queue pair for memory that a NIC cannot reach. A link has none, or a client
 * and a server. */
bool mesh_rdma_link_add_pipe(struct mesh_link *link, struct mesh_rdma_queue_pair *pair,
                             bool is_client, uint32_t message_bytes, struct mesh_error *error);
