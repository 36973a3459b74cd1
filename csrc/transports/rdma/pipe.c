#include "transports/rdma/pipe.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu_quirks.h"
#include "transports/rdma/failure.h"
#include "transports/rdma/memlock.h"

/* A pipe takes at most this fraction of the locked memory that is left, so that many peers fit. */
enum { MEMLOCK_SHARES = 64 };
enum { RAIL = 0 }; /* Pipes lie on a link's first rail. */

enum {
    WINDOW = 4,      /* the most data messages that are in flight or unread */
    CREDIT_LUMP = 2, /* An empty message returns this much credit, so at most two are in flight. */
    RECEIVES = WINDOW + WINDOW / CREDIT_LUMP,
    BUFFERS = RECEIVES + WINDOW, /* first those for receiving, and then those for sending */
    CREDIT_ID = RECEIVES,        /* The ids below this one are those of receives, by slot. */
    BYTES_ID,
};

_Static_assert((int)RECEIVES <= MESH_RDMA_RECEIVES, "the receive queue is too short");

struct rdma_pipe {
    struct mesh_pipe pipe;
    struct mesh_link *link;
    struct mesh_rdma_queue_pair *pair;
    struct ibv_mr *mr;
    int error;
    const char *failed_call; /* the verbs call that gave `error`, if one did */
    struct mesh_rdma_failure failure;
    unsigned credit;
    unsigned sent, sends_done;
    unsigned arrived, emptied; /* counters that index `pending` */
    struct {
        uint32_t slot, start, end;
    } pending[WINDOW];
    uint32_t message_bytes;
    char *buffers;
};

static char *buffer_at(const struct rdma_pipe *self, uint32_t slot)
{
    return self->buffers + (size_t)slot * self->message_bytes;
}

static void note(struct rdma_pipe *self, const char *call, int code)
{
    if (!self->error && code) {
        self->error = code;
        self->failed_call = call;
    }
}

/* Returns the result of a send or a receive. A link keeps only its first error, so the one given
 * here replaces the bare errno value that the lane would give. */
static ssize_t conclude(struct rdma_pipe *self, ssize_t total)
{
    if (self->failure.at) {
        if (!mesh_rdma_failure_report(&self->failure, self->link, RAIL, self->pair)) {
            mesh_link_notify_lanes(self->link);
            return 0;
        }
    } else if (self->failed_call) {
        mesh_rdma_fail_rail(self->link, RAIL, self->failed_call, strerror(self->error));
    }
    return self->error ? -self->error : total;
}

static void post_receive(struct rdma_pipe *self, uint32_t slot)
{
    struct ibv_sge buffer = {(uintptr_t)buffer_at(self, slot), self->message_bytes, self->mr->lkey};
    struct ibv_recv_wr *refused, request = {.wr_id = slot, .sg_list = &buffer, .num_sge = 1};
    note(self, "ibv_post_recv failed", ibv_post_recv(self->pair->qp, &request, &refused));
}

static void post_send(struct rdma_pipe *self, char *bytes, uint32_t length)
{
    struct ibv_sge buffer = {(uintptr_t)bytes, length, self->mr->lkey};
    struct ibv_send_wr *refused, request = {
                                     .wr_id = length ? BYTES_ID : CREDIT_ID,
                                     .sg_list = &buffer,
                                     .num_sge = length != 0,
                                     .opcode = IBV_WR_SEND,
                                     .send_flags = IBV_SEND_SIGNALED,
                                 };
    note(self, "ibv_post_send failed", ibv_post_send(self->pair->qp, &request, &refused));
}

static void take_completion(struct rdma_pipe *self, const struct ibv_wc *done)
{
    uint32_t slot = (uint32_t)done->wr_id;
    if (done->status != IBV_WC_SUCCESS) {
        mesh_rdma_failure_note(&self->failure, done);
        note(self, NULL, EIO);
    } else if (slot >= RECEIVES) {
        self->sends_done += slot == BYTES_ID;
    } else if (!done->byte_len) {
        post_receive(self, slot);
        if ((self->credit += CREDIT_LUMP) > WINDOW)
            note(self, NULL, EPROTO);
    } else if (self->arrived - self->emptied == WINDOW) {
        note(self, NULL, EPROTO);
    } else {
        self->pending[self->arrived % WINDOW].slot = slot;
        self->pending[self->arrived % WINDOW].start = 0;
        self->pending[self->arrived++ % WINDOW].end = done->byte_len;
    }
}

static void reap(struct rdma_pipe *self)
{
    struct ibv_wc completions[4 * RECEIVES]; /* more than can be outstanding */
    int count = ibv_poll_cq(self->pair->cq, MESH_COUNT(completions), completions);
    if (count < 0)
        note(self, "ibv_poll_cq failed", EIO);
    for (int i = 0; i < count; i++)
        take_completion(self, &completions[i]);
}

/* A position in a list of parts. */
struct cursor {
    const struct iovec *part, *end;
    size_t offset;
};

static uint32_t copy(struct cursor *at, char *buffer, uint32_t most, bool into_buffer)
{
    uint32_t copied = 0;
    while (copied < most && at->part < at->end) {
        char *memory = (char *)at->part->iov_base + at->offset;
        size_t length = MESH_MIN(at->part->iov_len - at->offset, most - copied);
        mesh_copy(into_buffer ? buffer + copied : memory, into_buffer ? memory : buffer + copied,
                  length);
        copied += (uint32_t)length;
        if ((at->offset += length) == at->part->iov_len)
            *at = (struct cursor){at->part + 1, at->end, 0};
    }
    return copied;
}

static ssize_t send_parts(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    struct rdma_pipe *self = (struct rdma_pipe *)pipe;
    struct cursor at = {parts, parts + count, 0};
    uint32_t most = MESH_MIN(self->message_bytes,
                             MESH_MIN(self->pair->here.max_message, self->pair->there.max_message));
    ssize_t total = 0;
    reap(self);
    while (!self->error && self->credit && self->sent - self->sends_done < WINDOW) {
        char *buffer = buffer_at(self, RECEIVES + self->sent % WINDOW);
        uint32_t length = copy(&at, buffer, most, true);
        if (!length)
            break;
        post_send(self, buffer, length);
        self->sent++;
        self->credit--;
        total += length;
    }
    return conclude(self, total);
}

static ssize_t receive_parts(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    struct rdma_pipe *self = (struct rdma_pipe *)pipe;
    struct cursor at = {parts, parts + count, 0};
    ssize_t total = 0;
    reap(self);
    while (!self->error && self->emptied != self->arrived && at.part < at.end) {
        unsigned oldest = self->emptied % WINDOW;
        uint32_t slot = self->pending[oldest].slot, *start = &self->pending[oldest].start;
        uint32_t length =
            copy(&at, buffer_at(self, slot) + *start, self->pending[oldest].end - *start, false);
        total += length;
        if ((*start += length) < self->pending[oldest].end)
            break;
        post_receive(self, slot);
        if (++self->emptied % CREDIT_LUMP == 0)
            post_send(self, NULL, 0);
    }
    return conclude(self, total);
}

static void arm(struct mesh_pipe *pipe)
{
    struct rdma_pipe *self = (struct rdma_pipe *)pipe;
    note(self, "ibv_req_notify_cq failed", mesh_rdma_queue_pair_arm(self->pair));
}

static void close_pipe(struct mesh_pipe *pipe)
{
    struct rdma_pipe *self = (struct rdma_pipe *)pipe;
    struct mesh_rdma_device *device = mesh_rdma_device_ref(self->pair->device);
    mesh_rdma_queue_pair_close(self->pair);
    size_t bytes = BUFFERS * self->message_bytes;
    if (self->mr) {
        ibv_dereg_mr(self->mr); /* This fails only with a dead device. */
        mesh_rdma_memlock_give_back(mesh_rdma_memlock_cost(self->buffers, bytes));
    }
    if (self->buffers)
        mesh_buffers_unmap(self->buffers, bytes);
    mesh_rdma_device_unref(device);
    free(self);
}

uint32_t mesh_rdma_pipe_message_bytes(void)
{
    uint64_t affordable = mesh_rdma_memlock_left() / MEMLOCK_SHARES / BUFFERS;
    uint32_t bytes = MESH_RDMA_LARGEST_MESSAGE;
    while (bytes > affordable && bytes > MESH_RDMA_LEAST_MESSAGE)
        bytes /= 2;
    return bytes;
}

static void pin_buffers(struct rdma_pipe *self, struct mesh_error *error)
{
    struct mesh_rdma_device *device = self->pair->device;
    size_t bytes = BUFFERS * self->message_bytes;
    if (!(self->buffers = mesh_buffers_map(bytes, error)))
        return;
    if ((self->mr = ibv_reg_mr(device->pd, self->buffers, bytes, IBV_ACCESS_LOCAL_WRITE)))
        mesh_rdma_memlock_take_reserve(mesh_rdma_memlock_cost(self->buffers, bytes));
    else
        mesh_rdma_fail_to_register(error, device, "staging buffers", bytes, errno);
}

struct mesh_pipe *mesh_rdma_pipe(struct mesh_link *link, struct mesh_rdma_queue_pair *pair,
                                 uint32_t message_bytes, struct mesh_error *error)
{
    static const struct mesh_pipe_ops ops = {send_parts, receive_parts, arm, close_pipe};
    struct rdma_pipe *self = mesh_alloc_zeroed(sizeof *self);
    self->pipe = (struct mesh_pipe){.ops = &ops, .fd = pair->channel->fd, .read_ahead = MESH_KIB};
    self->link = link;
    self->pair = pair;
    self->credit = WINDOW;
    /* The buffers are one MR, and both ends must arrive at the same size. */
    uint64_t largest_mr = MESH_MIN(pair->here.chunk_bytes, pair->there.chunk_bytes);
    self->message_bytes = (uint32_t)MESH_MIN(message_bytes, largest_mr / BUFFERS);
    pin_buffers(self, error);
    for (uint32_t slot = 0; self->mr && slot < RECEIVES; slot++)
        post_receive(self, slot);
    if (self->error)
        mesh_rdma_fail(error, pair->device, "ibv_post_recv", self->error);
    if (self->mr && !self->error)
        return &self->pipe;
    close_pipe(&self->pipe);
    return NULL;
}
