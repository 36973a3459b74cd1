#include "transports/rdma/queue_pair.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/fork.h"
#include "transports/rdma/memlock.h"

enum {
    SEND_SLOTS = 1024,
    FEW_SEND_SLOTS = 32, /* However little locked memory there is, a queue pair asks for these. */
    MIN_SEND_SLOTS = 8,
    SLOT_BYTES = 512,     /* the most that a ConnectX pins for a slot and its completion */
    MEMLOCK_SHARES = 256, /* A queue pair takes at most this fraction of the locked memory left. */
    MIN_SPAN = 4096,      /* the least that we accept as a peer's largest message or MR */
    INLINE_BYTES = 128,
    RETRIES = 6, /* the most that is finite everywhere, since soft-RoCE takes 7 to mean for ever */
    RNR_TIMER = 12, /* 0.64 ms */
    HOP_LIMIT = 255,
    MODIFY_ATTEMPTS = 2,
    PROBE_REPEATS = 3, /* With a read for each of the five MTUs, these fit MIN_SEND_SLOTS. */
};

static int modify(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    int code, attempts = MODIFY_ATTEMPTS;
    do /* Resolving a neighbour can time out. */
        code = ibv_modify_qp(qp, attributes, IBV_QP_STATE | mask);
    while (code == ETIMEDOUT && --attempts);
    return code;
}

/* The queues of a real NIC are pinned, and count against RLIMIT_MEMLOCK. At their full depth, those
 * of one link over eight NICs would take more than Docker's default of 8 MiB. */
static int affordable_slots(int most)
{
    uint64_t affordable = mesh_rdma_memlock_left() / MEMLOCK_SHARES / SLOT_BYTES;
    unsigned slots = SEND_SLOTS;
    while (slots > affordable && slots > FEW_SEND_SLOTS)
        slots /= 2;
    return MESH_MIN((int)slots, most);
}

static bool create_queues(struct mesh_rdma_queue_pair *pair, struct mesh_error *error)
{
    struct mesh_rdma_device *device = pair->device;
    int most = MESH_MIN(device->limits.max_qp_wr, device->limits.max_cqe - MESH_RDMA_RECEIVES);
    int slots = affordable_slots(most);
    if (!(pair->channel = ibv_create_comp_channel(device->context)))
        return mesh_rdma_fail(error, device, "ibv_create_comp_channel", errno);
    if (fcntl(mesh_fd_own(pair->channel->fd), F_SETFL, O_NONBLOCK))
        return mesh_rdma_fail(error, device, "fcntl", errno);
    static atomic_uint queues_made; /* This spreads the queues' interrupts over the cores. */
    int vector = (int)(queues_made++ % (unsigned)MESH_MAX(device->context->num_comp_vectors, 1));
    /* After an error even unsignalled requests complete, so each slot needs an entry. */
    if (!(pair->cq = ibv_create_cq(device->context, slots + MESH_RDMA_RECEIVES, NULL, pair->channel,
                                   vector)))
        return mesh_rdma_fail(error, device, "ibv_create_cq", errno);

    /* The inline limit cannot be queried, and advertised depths may be out of reach: back off. */
    for (uint32_t inline_bytes = INLINE_BYTES; slots >= MIN_SEND_SLOTS;) {
        struct ibv_qp_init_attr attributes = {
            .qp_context = pair,
            .send_cq = pair->cq,
            .recv_cq = pair->cq,
            .qp_type = IBV_QPT_RC,
            .cap = {(uint32_t)slots, MESH_RDMA_RECEIVES, 1, 1, inline_bytes},
        };
        if ((pair->qp = ibv_create_qp(device->pd, &attributes))) {
            pair->send_slots = (uint32_t)slots;
            pair->inline_bytes = MESH_MIN(attributes.cap.max_inline_data, inline_bytes);
            return true;
        }
        if (inline_bytes)
            inline_bytes = inline_bytes > 32 ? inline_bytes / 2 : 0;
        else
            slots /= 2;
    }
    return mesh_rdma_fail(error, device, "ibv_create_qp", errno);
}

static bool describe(struct mesh_rdma_queue_pair *pair, struct mesh_error *error)
{
    struct mesh_rdma_device *device = pair->device;
    struct ibv_port_attr port;
    union ibv_gid gid;
    uint32_t random;
    int code = ibv_query_port(device->context, pair->path.port, &port);
    if (code)
        return mesh_rdma_fail(error, device, "ibv_query_port", code);
    if (ibv_query_gid(device->context, pair->path.port, pair->path.gid_index, &gid))
        return mesh_rdma_fail(error, device, "ibv_query_gid", errno);
    if (getentropy(&random, sizeof random))
        return mesh_rdma_fail(error, device, "getentropy", errno);
    pair->here = (struct mesh_rdma_endpoint){
        .probe_address = (uintptr_t)device->scratch->sink,
        .probe_rkey = device->scratch_mr->rkey,
        .chunk_bytes = mesh_rdma_chunk_bytes(device),
        .qp_number = pair->qp->qp_num,
        .first_psn = random & 0xffffff,
        .max_message = port.max_msg_sz,
        .lid = port.lid,
        .mtu = (uint8_t)port.active_mtu,
        .reads_served = (uint8_t)MESH_MIN(device->limits.max_qp_rd_atom, 128),
        .needs_grh =
            port.link_layer == IBV_LINK_LAYER_ETHERNET || port.flags & IBV_QPF_GRH_REQUIRED,
    };
    memcpy(pair->here.gid, gid.raw, sizeof gid.raw);
    return true;
}

static bool initialise(struct mesh_rdma_queue_pair *pair, struct mesh_error *error)
{
    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = pair->path.pkey_index,
        .port_num = pair->path.port,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    };
    int code = modify(pair->qp, &init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return !code || mesh_rdma_fail(error, pair->device, "ibv_modify_qp to INIT", code);
}

struct mesh_rdma_queue_pair *mesh_rdma_queue_pair_open(struct mesh_rdma_device *device,
                                                       struct mesh_rdma_path path,
                                                       struct mesh_error *error)
{
    struct mesh_rdma_queue_pair *pair = mesh_alloc_zeroed(sizeof *pair);
    pair->device = mesh_rdma_device_ref(device);
    pair->path = path;
    if (create_queues(pair, error) && initialise(pair, error) && describe(pair, error))
        return pair;
    mesh_rdma_queue_pair_close(pair);
    return NULL;
}

void mesh_rdma_queue_pair_close(struct mesh_rdma_queue_pair *pair)
{
    /* These fail only on a device that is gone, and then it touches no memory either. */
    if (pair->qp) {
        struct ibv_qp_attr broken = {.qp_state = IBV_QPS_ERR};
        modify(pair->qp, &broken, 0);
        ibv_destroy_qp(pair->qp);
    }
    if (pair->cq)
        ibv_destroy_cq(pair->cq);
    if (pair->channel) {
        mesh_fd_disown(pair->channel->fd);
        ibv_destroy_comp_channel(pair->channel);
    }
    mesh_rdma_device_unref(pair->device);
    free(pair);
}

static struct ibv_ah_attr address_of(const struct mesh_rdma_queue_pair *pair)
{
    const struct mesh_rdma_endpoint *here = &pair->here, *there = &pair->there;
    bool in_other_subnet = memcmp(here->gid, there->gid, 8);
    struct ibv_ah_attr address = {
        .dlid = there->lid,
        .sl = pair->path.service_level,
        .port_num = pair->path.port,
        .is_global = here->needs_grh || there->needs_grh || in_other_subnet,
        .grh = {.sgid_index = pair->path.gid_index,
                .hop_limit = HOP_LIMIT,
                .traffic_class = pair->path.traffic_class},
    };
    memcpy(address.grh.dgid.raw, there->gid, sizeof there->gid);
    return address;
}

bool mesh_rdma_queue_pair_connect(struct mesh_rdma_queue_pair *pair,
                                  const struct mesh_rdma_endpoint *there, struct mesh_error *error)
{
    if (there->max_message < MIN_SPAN || there->chunk_bytes < MIN_SPAN || !there->reads_served ||
        !there->mtu)
        return mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE,
                         "the peer's device has unusable limits");
    pair->there = *there;
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = MESH_MIN(pair->here.mtu, there->mtu),
        .dest_qp_num = there->qp_number,
        .rq_psn = there->first_psn,
        .max_dest_rd_atomic = pair->here.reads_served,
        .min_rnr_timer = RNR_TIMER,
        .ah_attr = address_of(pair),
    };
    int code = modify(pair->qp, &receiving,
                      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (code)
        return mesh_rdma_fail(error, pair->device, "ibv_modify_qp to RTR", code);

    struct ibv_qp_attr sending = {
        .qp_state = IBV_QPS_RTS,
        .timeout = pair->path.ack_timeout,
        .retry_cnt = RETRIES,
        .sq_psn = pair->here.first_psn,
        .max_rd_atomic =
            (uint8_t)MESH_MIN(pair->device->limits.max_qp_init_rd_atom, there->reads_served),
    };
    code = modify(pair->qp, &sending,
                  IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                      IBV_QP_MAX_QP_RD_ATOMIC);
    return !code || mesh_rdma_fail(error, pair->device, "ibv_modify_qp to RTS", code);
}

int mesh_rdma_queue_pair_arm(struct mesh_rdma_queue_pair *pair)
{
    struct ibv_cq *cq;
    void *context;
    while (!ibv_get_cq_event(pair->channel, &cq, &context))
        ibv_ack_cq_events(cq, 1);
    return ibv_req_notify_cq(pair->cq, 0);
}

void mesh_rdma_queue_pair_note_event(const struct ibv_async_event *event)
{
    enum ibv_event_type type = event->event_type;
    if (type != IBV_EVENT_QP_FATAL && type != IBV_EVENT_QP_REQ_ERR &&
        type != IBV_EVENT_QP_ACCESS_ERR)
        return;
    struct mesh_rdma_queue_pair *pair = event->element.qp->qp_context;
    if (!atomic_load(&pair->fault))
        atomic_store(&pair->fault, ibv_event_type_str(type));
}

double mesh_rdma_queue_pair_retry_seconds(const struct mesh_rdma_queue_pair *pair)
{
    return (RETRIES + 1) * 4.096e-6 * (double)(UINT64_C(1) << pair->path.ack_timeout);
}

/* Returns 1 for a completion, 0 at the deadline, and -1 after an error. */
static int await_probe(struct mesh_rdma_queue_pair *pair, uint64_t deadline,
                       struct mesh_error *error)
{
    for (;;) {
        struct ibv_wc completion;
        int code = mesh_rdma_queue_pair_arm(pair);
        int count = code ? -1 : ibv_poll_cq(pair->cq, 1, &completion);
        if (count < 0) {
            mesh_rdma_fail(error, pair->device, code ? "ibv_req_notify_cq" : "ibv_poll_cq",
                           code ? code : EIO);
            return -1;
        }
        if (count && completion.status != IBV_WC_SUCCESS) {
            mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "a probe read failed: %s",
                      ibv_wc_status_str(completion.status));
            return -1;
        }
        if (count)
            pair->here.mtu = MESH_MAX(pair->here.mtu, (uint8_t)completion.wr_id);
        uint64_t now = mesh_now();
        if (count || now >= deadline)
            return count;
        struct pollfd event = {pair->channel->fd, POLLIN, 0};
        poll(&event, 1, mesh_poller_timeout(now, deadline));
    }
}

int mesh_rdma_queue_pair_post_probe(struct mesh_rdma_queue_pair *pair, uint32_t bytes, uint64_t id)
{
    struct mesh_rdma_device *device = pair->device;
    struct ibv_sge sink = {(uintptr_t)device->scratch->sink, bytes, device->scratch_mr->lkey};
    struct ibv_send_wr *refused;
    struct ibv_send_wr read = {
        .wr_id = id,
        .sg_list = &sink,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {pair->there.probe_address, pair->there.probe_rkey},
    };
    return ibv_post_send(pair->qp, &read, &refused);
}

bool mesh_rdma_queue_pair_probe(struct mesh_rdma_queue_pair *pair, uint64_t timeout,
                                struct mesh_error *error)
{
    /* Only the queue pair with the right number, sequence and key could answer these. They complete
     * in order, so the last one that does gives the path's MTU. A read's id is the MTU it proves.
     */
    unsigned largest = MESH_MIN(pair->here.mtu, pair->there.mtu);
    pair->here.mtu = 0;
    unsigned unanswered = 0, repeats = 0;
    int code = 0;
    for (unsigned mtu = IBV_MTU_256; !code && mtu <= largest; mtu++, unanswered++)
        code = mesh_rdma_queue_pair_post_probe(pair, 128u << mtu, mtu);
    while (!code && unanswered) {
        int count = await_probe(pair, mesh_now() + timeout / (PROBE_REPEATS + 1), error);
        if (count < 0)
            return false;
        if (count) {
            unanswered--;
        } else if (repeats++ < PROBE_REPEATS) {
            /* The ack timeout may be longer than the whole probe. The sequence number of a further
             * read shows the NICs that a packet was lost, and they resend that at once. */
            code = mesh_rdma_queue_pair_post_probe(pair, 1, 0);
            unanswered++;
        } else {
            return mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "a probe read got no answer");
        }
    }
    return !code || mesh_rdma_fail(error, pair->device, "ibv_post_send", code);
}
