/* A reliable-connected queue pair with its own completion queue, from creation to its probe. */
#pragma once

#include "transports/rdma/device.h"

/* All that the other end needs in order to connect. It crosses the link as these bytes. */
struct mesh_rdma_endpoint {
    uint8_t gid[16];
    uint64_t probe_address, chunk_bytes;
    uint32_t probe_rkey, qp_number, first_psn, max_message;
    uint16_t lid;
    uint8_t reads_served;
    uint8_t needs_grh;
    uint8_t reserved[3];
    /* An enum ibv_mtu. After a probe it is the largest that passed, or 0. It must stay last, since
     * probing.py reads it, and lowers the peer's before it connects. */
    uint8_t mtu;
};

enum { MESH_RDMA_RECEIVES = 6 }; /* Only a pipe posts receives. */

struct mesh_rdma_path {
    uint8_t port, gid_index, service_level, traffic_class, pkey_index;
    uint8_t ack_timeout; /* Each attempt waits 4.096 microseconds times 2 to this power. */
};

struct mesh_rdma_queue_pair {
    struct mesh_rdma_device *device;
    struct mesh_rdma_path path;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    uint32_t send_slots, inline_bytes;
    struct mesh_rdma_endpoint here, there;
    /* The first fault that the device has reported for it, or null. The event loop sets this. */
    _Atomic(const char *) fault;
};

struct mesh_rdma_queue_pair *mesh_rdma_queue_pair_open(struct mesh_rdma_device *device,
                                                       struct mesh_rdma_path path,
                                                       struct mesh_error *error);

/* After this call the NIC touches no memory on this queue pair's behalf, for either end. */
void mesh_rdma_queue_pair_close(struct mesh_rdma_queue_pair *pair);

/* May block for seconds while the address is resolved. */
bool mesh_rdma_queue_pair_connect(struct mesh_rdma_queue_pair *pair,
                                  const struct mesh_rdma_endpoint *there, struct mesh_error *error);

/* Reads one packet of each size up to the MTU from the other end, once that is connected too. */
bool mesh_rdma_queue_pair_probe(struct mesh_rdma_queue_pair *pair, uint64_t timeout,
                                struct mesh_error *error);

/* Posts a signalled read of the other end's scratch page. Returns 0 or an errno value. */
int mesh_rdma_queue_pair_post_probe(struct mesh_rdma_queue_pair *pair, uint32_t bytes, uint64_t id);

/* If the event is a queue pair's fault, records it there. Call this before acknowledging the event,
 * which keeps the queue pair alive until then. */
void mesh_rdma_queue_pair_note_event(const struct ibv_async_event *event);

/* How long a path may be silent before the NIC gives it up. */
double mesh_rdma_queue_pair_retry_seconds(const struct mesh_rdma_queue_pair *pair);

/* Makes the channel signal the next completion. Returns 0 or an errno value. */
int mesh_rdma_queue_pair_arm(struct mesh_rdma_queue_pair *pair);
