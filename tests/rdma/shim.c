/* Sits between meshrdma and the real libibverbs, to fail chosen calls and to enforce the limits of
 * smaller devices. It must be loaded first; shim.py does that, and steers it. */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#undef ibv_get_device_list
#undef ibv_reg_mr

#define REAL(name) ((__typeof__(&name))dlsym(library, #name))
#define EXCEEDS(value, limit) ((limit) && (uint64_t)(value) > (limit))
#define CLAMP(value, limit) ((value) = EXCEEDS(value, limit) ? (limit) : (uint64_t)(value))

enum { QUEUES = 64, MOST_SIGNALLED = 1024 };

/* Zero leaves the device's own limit. */
struct {
    uint64_t reads_served, reads_initiated, inline_bytes, send_slots, message_bytes, region_bytes;
    uint64_t vendor_id;
} shim_limits;

struct {
    _Atomic uint64_t faults, excesses, longest_message;
    _Atomic uint64_t path_mtu, gid_index, service_level, traffic_class, ack_timeout,
        reads_outstanding;
    _Atomic uint64_t pinnings_held, queue_bytes;
} shim_seen;

/* A registration of just this many bytes waits until the number changes. */
_Atomic uint64_t shim_held_length;

static void *library;
static struct ibv_context_ops provider;
static int (*provider_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);

static struct ibv_qp *first_qp, *last_qp;
static char doomed_call[32];
static atomic_long passes_left, faults_left;

/* As on hardware, a send slot is free only once a completion at or after it has been polled. */
static struct send_queue {
    uint64_t posted, freed, signalled, polled, signalled_at[MOST_SIGNALLED];
} send_queues[QUEUES];

__attribute__((constructor)) static void open_library(void)
{
    library = dlopen("libibverbs.so.1", RTLD_NOW);
}

void shim_fail(const char *call, long after, long times)
{
    faults_left = 0;
    snprintf(doomed_call, sizeof doomed_call, "%s", call);
    passes_left = after;
    faults_left = times;
}

static bool fails(const char *call)
{
    if (faults_left <= 0 || strcmp(call, doomed_call) || passes_left-- > 0 || faults_left-- <= 0)
        return false;
    shim_seen.faults++;
    errno = EIO;
    return true;
}

static int refuse(void)
{
    shim_seen.excesses++;
    return errno = EINVAL;
}

static bool admit(struct send_queue *queue, const struct ibv_send_wr *request)
{
    uint64_t bytes = 0;
    for (int i = 0; i < request->num_sge; i++)
        bytes += request->sg_list[i].length;
    if (bytes > shim_seen.longest_message)
        shim_seen.longest_message = bytes;
    if (EXCEEDS(bytes, shim_limits.message_bytes) ||
        (request->send_flags & IBV_SEND_INLINE && EXCEEDS(bytes, shim_limits.inline_bytes)) ||
        EXCEEDS(queue->posted + 1 - queue->freed, shim_limits.send_slots))
        return false;
    queue->posted++;
    if (request->send_flags & IBV_SEND_SIGNALED)
        queue->signalled_at[queue->signalled++ % MOST_SIGNALLED] = queue->posted;
    return true;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
    if (fails("ibv_post_send")) {
        if (chain->next) { /* the worst case: the head of the chain is live */
            struct ibv_send_wr head = *chain;
            head.next = NULL;
            provider.post_send(qp, &head, refused);
        }
        *refused = chain->next ? chain->next : chain;
        return EIO;
    }
    for (struct ibv_send_wr *request = chain; request; request = request->next)
        if (!admit(&send_queues[qp->qp_num % QUEUES], request)) {
            *refused = chain;
            return refuse();
        }
    return provider.post_send(qp, chain, refused);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    int count = fails("ibv_poll_cq") ? -1 : provider.poll_cq(cq, most, completions);
    for (int i = 0; i < count; i++) {
        struct send_queue *queue = &send_queues[completions[i].qp_num % QUEUES];
        if (completions[i].status == IBV_WC_SUCCESS)
            queue->freed = queue->signalled_at[queue->polled++ % MOST_SIGNALLED];
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    return fails("ibv_req_notify_cq") ? EIO : provider.req_notify_cq(cq, solicited_only);
}

static int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port,
                      size_t size)
{
    int code = fails("ibv_query_port") ? EIO : provider_query_port(context, number, port, size);
    if (!code)
        CLAMP(port->max_msg_sz, shim_limits.message_bytes);
    return code;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    return fails(__func__) ? NULL : REAL(ibv_get_device_list)(count);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = fails(__func__) ? NULL : REAL(ibv_open_device)(device);
    if (context) { /* these four are inline functions, which call through the context */
        provider = context->ops;
        provider_query_port = verbs_get_ctx(context)->query_port;
        context->ops.post_send = post_send;
        context->ops.poll_cq = poll_cq;
        context->ops.req_notify_cq = req_notify_cq;
        verbs_get_ctx(context)->query_port = query_port;
    }
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device)
{
    int code = fails(__func__) ? EIO : REAL(ibv_query_device)(context, device);
    if (!code) {
        CLAMP(device->max_qp_rd_atom, shim_limits.reads_served);
        CLAMP(device->max_qp_init_rd_atom, shim_limits.reads_initiated);
        CLAMP(device->max_qp_wr, shim_limits.send_slots);
        CLAMP(device->max_mr_size, shim_limits.region_bytes);
        if (shim_limits.vendor_id)
            device->vendor_id = (uint32_t)shim_limits.vendor_id;
    }
    return code;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    return fails(__func__) ? -1 : REAL(ibv_query_gid)(context, port, index, gid);
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    return fails("ibv_query_gid_ex")
               ? EIO
               : REAL(_ibv_query_gid_ex)(context, port, index, entry, flags, size);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return fails(__func__) ? NULL : REAL(ibv_alloc_pd)(context);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    shim_seen.pinnings_held += length == shim_held_length;
    while (length == shim_held_length)
        usleep(1000);
    if (fails("ibv_reg_mr") || (EXCEEDS(length, shim_limits.region_bytes) && refuse()))
        return NULL;
    return REAL(ibv_reg_mr_iova2)(pd, address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    return fails(__func__) ? NULL : REAL(ibv_create_comp_channel)(context);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *owner,
                             struct ibv_comp_channel *channel, int vector)
{
    return fails(__func__) ? NULL : REAL(ibv_create_cq)(context, entries, owner, channel, vector);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **owner)
{
    return fails(__func__) ? -1 : REAL(ibv_get_cq_event)(channel, cq, owner);
}

/* Returns what mlx5 pins for a queue. Soft-RoCE keeps its queues in the kernel, and pins nothing.
 */
static uint64_t ring_bytes(uint64_t entries, uint64_t entry_bytes)
{
    uint64_t bytes = 4096;
    while (bytes < entries * entry_bytes)
        bytes *= 2;
    return bytes;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    if (fails(__func__) ||
        (EXCEEDS(attributes->cap.max_send_wr, shim_limits.send_slots) && refuse()))
        return NULL;
    if (EXCEEDS(attributes->cap.max_inline_data, shim_limits.inline_bytes)) {
        errno = EINVAL; /* not counted, as trying is the only way to learn this limit */
        return NULL;
    }
    struct ibv_qp *qp = REAL(ibv_create_qp)(pd, attributes);
    if (qp) {
        CLAMP(attributes->cap.max_inline_data, shim_limits.inline_bytes);
        CLAMP(attributes->cap.max_send_wr, shim_limits.send_slots);
        send_queues[qp->qp_num % QUEUES] = (struct send_queue){0};
        first_qp = first_qp ? first_qp : qp;
        last_qp = qp;
        shim_seen.queue_bytes =
            ring_bytes(attributes->cap.max_send_wr, 256) + ring_bytes(qp->send_cq->cqe + 1u, 64);
    }
    return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    if (fails(__func__))
        return EIO;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC &&
        EXCEEDS(attributes->max_dest_rd_atomic, shim_limits.reads_served))
        return refuse();
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC) {
        if (EXCEEDS(attributes->max_rd_atomic, shim_limits.reads_initiated))
            return refuse();
        shim_seen.reads_outstanding = attributes->max_rd_atomic;
    }
    if (mask & IBV_QP_TIMEOUT)
        shim_seen.ack_timeout = attributes->timeout;
    if (mask & IBV_QP_PATH_MTU)
        shim_seen.path_mtu = 128u << attributes->path_mtu;
    if (mask & IBV_QP_AV) {
        shim_seen.gid_index = attributes->ah_attr.grh.sgid_index;
        shim_seen.service_level = attributes->ah_attr.sl;
        shim_seen.traffic_class = attributes->ah_attr.grh.traffic_class;
    }
    return REAL(ibv_modify_qp)(qp, attributes, mask);
}

/* The faults "queue pair" and "last queue pair" break the first or the last one, as a NIC does on a
 * peer's bad request. That is reported with the device's next real event. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    struct ibv_qp *qp = fails("queue pair") ? first_qp : fails("last queue pair") ? last_qp : NULL;
    if (!qp)
        return REAL(ibv_get_async_event)(context, event);
    *event = (struct ibv_async_event){{.qp = qp}, IBV_EVENT_QP_ACCESS_ERR};
    return REAL(ibv_modify_qp)(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (event->event_type != IBV_EVENT_QP_ACCESS_ERR)
        REAL(ibv_ack_async_event)(event);
}

/* A destructor fails when the device has gone, and its object with it. So these do destroy. */
#define DESTRUCTOR(name, type)                                                                     \
    int name(struct type *object)                                                                  \
    {                                                                                              \
        int code = REAL(name)(object);                                                             \
        return fails(__func__) ? EIO : code;                                                       \
    }

DESTRUCTOR(ibv_destroy_qp, ibv_qp)
DESTRUCTOR(ibv_destroy_cq, ibv_cq)
DESTRUCTOR(ibv_destroy_comp_channel, ibv_comp_channel)
DESTRUCTOR(ibv_dereg_mr, ibv_mr)
DESTRUCTOR(ibv_dealloc_pd, ibv_pd)
DESTRUCTOR(ibv_close_device, ibv_context)
