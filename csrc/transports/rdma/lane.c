#include "transports/rdma/lane.h"

#include <string.h>

#include "link/peer.h"
#include "transports/rdma/bounce.h"
#include "transports/rdma/failure.h"
#include "transports/rdma/gpu.h"
#include "transports/rdma/memory.h"

enum {
    SLICE_BYTES = 512 * MESH_KIB,
    WINDOW = 2 * MESH_MIB, /* enough for 400 Gb/s with 40 microseconds of delay */
    SLICES_IN_FLIGHT = 256,
    MAX_CHAIN = 128,
    LEAST_SHARE = 16, /* the reads that a ConnectX keeps in flight on one queue pair */
    /* A piece may cross a chunk boundary on each side, and be followed by a flush. */
    REQUESTS_PER_PIECE = 4,
    POLL_BATCH = 16,
    FENCE_ID = 1, /* The work requests of a slice have id 0. */
};

struct rdma_lane {
    struct mesh_lane lane;
    struct mesh_rdma_queue_pair *pair;
    unsigned rail;
    uint32_t free_slots; /* in the send queue; a slice's `transport_data` is how many it holds */
    unsigned chained;
    uint64_t fence; /* the latest fence that it has begun */
    struct mesh_rdma_failure failure;
    bool is_fencing, has_posted_since_fence;
    unsigned bounces_begun, bounces_ended; /* Slices take the bounce buffer's slots in turn. */
    struct ibv_send_wr chain[MAX_CHAIN * REQUESTS_PER_PIECE + 1];
    struct ibv_sge buffers[MAX_CHAIN * REQUESTS_PER_PIECE + 1];
};

static bool fail(struct rdma_lane *self, const char *what, const char *why)
{
    mesh_rdma_fail_rail(self->lane.link, self->rail, what, why);
    return false;
}

static void append(struct rdma_lane *self, enum ibv_wr_opcode opcode, struct ibv_sge buffer,
                   uint64_t remote_address, uint32_t rkey)
{
    unsigned at = self->chained++;
    bool inlines = opcode == IBV_WR_RDMA_WRITE && buffer.length <= self->pair->inline_bytes;
    self->buffers[at] = buffer;
    self->chain[at] = (struct ibv_send_wr){
        .next = &self->chain[at + 1],
        .sg_list = &self->buffers[at],
        .num_sge = 1,
        .opcode = opcode,
        .send_flags = inlines ? IBV_SEND_INLINE : 0,
        .wr.rdma = {remote_address, rkey},
    };
}

/* Returns the chunk that holds `offset`, and shortens `*length` to end within it. */
static uint64_t locate(uint64_t offset, uint64_t chunk_bytes, uint64_t *length)
{
    uint64_t chunk = offset < chunk_bytes ? 0 : offset / chunk_bytes;
    *length = MESH_MIN(*length, (chunk + 1) * chunk_bytes - offset);
    return chunk;
}

/* `local` is the region that holds the piece: its own, or the bounce buffer. */
static void append_piece(struct rdma_lane *self, enum ibv_wr_opcode opcode, struct mesh_piece piece,
                         struct mesh_region *local)
{
    const struct mesh_rdma_memh *memh = mesh_rdma_memh_of(local, self->pair->device);
    const struct mesh_rdma_rkey *remote = (void *)piece.pair->remote->rkey;
    while (piece.length) {
        uint64_t length = piece.length;
        uint64_t here = locate(piece.local_offset, memh->chunk_bytes, &length);
        uint64_t there =
            locate(piece.remote_offset, remote->rails[self->rail].chunk_bytes, &length);
        struct ibv_sge buffer = {(uintptr_t)local->base + piece.local_offset, (uint32_t)length,
                                 memh->chunks[here]->lkey};
        append(self, opcode, buffer, remote->address + piece.remote_offset,
               remote->rails[self->rail].rkeys[there]);
        if (local->gpu) /* Inlining is a copy by the CPU, which cannot read GPU memory. */
            self->chain[self->chained - 1].send_flags = 0;
        piece.local_offset += length;
        piece.remote_offset += length;
        piece.length -= length;
    }
}

/* A write's completion says only that the other NIC has the bytes. A read behind the write forces
 * them into memory. */
static void append_flush(struct rdma_lane *self)
{
    const struct mesh_rdma_device *device = self->pair->device;
    const struct ibv_send_wr *last = &self->chain[self->chained - 1];
    struct ibv_sge sink = {(uintptr_t)device->scratch->sink, 1, device->scratch_mr->lkey};
    append(self, IBV_WR_RDMA_READ, sink, last->wr.rdma.remote_addr + last->sg_list->length - 1,
           last->wr.rdma.rkey);
}

static struct mesh_rdma_bounce *bounce_for(struct rdma_lane *self, const struct mesh_slice *slice)
{
    struct mesh_rdma_link *link = (struct mesh_rdma_link *)self->lane.link;
    return mesh_rdma_uses_bounce(&slice->transfer->plan) ? atomic_load(&link->bounce) : NULL;
}

static void append_slice(struct rdma_lane *self, enum ibv_wr_opcode opcode,
                         const struct mesh_slice *slice)
{
    struct mesh_rdma_bounce *bounce = bounce_for(self, slice);
    uint64_t bounced = bounce ? mesh_rdma_bounce_offset(self->bounces_begun++) : 0;
    if (bounce && opcode == IBV_WR_RDMA_WRITE)
        mesh_rdma_bounce_copy(bounce, bounced, slice);
    struct mesh_piece piece;
    const struct mesh_remote *last = NULL;
    for (struct mesh_iter iter = mesh_slice_iter(slice); mesh_iter_next(&iter, &piece);) {
        const struct mesh_remote *next = piece.pair->remote;
        /* A read flushes only the writes to the device that it reads, and the next region may be on
         * another device. */
        if (opcode == IBV_WR_RDMA_WRITE && last && last != next &&
            (last->is_on_gpu || next->is_on_gpu))
            append_flush(self);
        last = next;
        if (bounce)
            piece.local_offset = bounced;
        append_piece(self, opcode, piece, bounce ? bounce->region : piece.pair->local);
        bounced += piece.length;
    }
}

static void complete_oldest(struct rdma_lane *self)
{
    const struct mesh_slice *slice = mesh_lane_oldest(&self->lane);
    struct mesh_rdma_bounce *bounce = bounce_for(self, slice);
    if (bounce && slice->op == MESH_READ)
        mesh_rdma_bounce_copy(bounce, mesh_rdma_bounce_offset(self->bounces_ended), slice);
    self->bounces_ended += bounce != NULL;
    self->free_slots += (uint32_t)slice->transport_data;
    const struct mesh_plan *plan = &slice->transfer->plan;
    struct mesh_error error;
    bool ok = !plan->gpus || plan->op != MESH_READ || mesh_rdma_gpu_flush(plan->gpus, &error);
    mesh_lane_complete(&self->lane, ok ? NULL : &error);
}

static bool post_slice(struct rdma_lane *self, struct mesh_slice *slice)
{
    bool writes = slice->op == MESH_WRITE;
    self->chained = 0;
    self->has_posted_since_fence = true;
    append_slice(self, writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, slice);
    if (writes)
        append_flush(self);

    struct ibv_send_wr *refused, *last = &self->chain[self->chained - 1];
    last->next = NULL;
    last->send_flags |= IBV_SEND_SIGNALED;
    slice->transport_data = self->chained;
    self->free_slots -= self->chained;
    /* Part of a refused chain may be live, so the slice ends only when the queue pair does. */
    int code = ibv_post_send(self->pair->qp, self->chain, &refused);
    return !code || fail(self, "ibv_post_send failed", strerror(code));
}

/* A queue pair keeps only a few reads in flight, so the lanes share a bulk transfer of many pieces
 * however few bytes it has. An idle lane takes a small share and a busy one takes more, which keeps
 * the chains of a long transfer long. Returns 0 if the next transfer is not to be shared. */
static uint32_t share_of(const struct mesh_lane *lane)
{
    unsigned waiting = atomic_load_explicit(&lane->link->peer->waiting, memory_order_relaxed);
    if (!lane->is_striped || waiting & lane->queues & 1u << MESH_QUEUE_EXPRESS)
        return 0;
    return LEAST_SHARE * (lane->in_flight + 1);
}

static bool post_slices(struct rdma_lane *self)
{
    bool posted = false;
    /* Waiting until a quarter of the send queue is free keeps the chains long. */
    while (self->free_slots > MESH_MAX(self->pair->send_slots / 4, REQUESTS_PER_PIECE) &&
           self->bounces_begun - self->bounces_ended < MESH_RDMA_BOUNCE_SLOTS) {
        uint32_t pieces = MESH_MIN((self->free_slots - 1) / REQUESTS_PER_PIECE, MAX_CHAIN);
        uint32_t share = share_of(&self->lane);
        pieces = share ? MESH_MIN(pieces, share) : pieces;
        struct mesh_slice *slice = mesh_lane_take(&self->lane, pieces);
        if (!slice || !post_slice(self, slice))
            break;
        posted = true;
        if (share && slice->pieces == pieces)
            break; /* The next lane takes its share before this one takes more. */
    }
    return posted;
}

static bool begin_fence(struct rdma_lane *self)
{
    uint64_t asked = atomic_load_explicit(&self->lane.link->fences.asked, memory_order_relaxed);
    if (asked == self->fence || self->is_fencing || !self->free_slots)
        return false;
    self->fence = asked;
    self->is_fencing = self->has_posted_since_fence;
    self->has_posted_since_fence = false;
    if (!self->is_fencing) {
        mesh_fence_pass(&self->lane, asked);
        return true;
    }
    self->free_slots--;
    int code = mesh_rdma_queue_pair_post_probe(self->pair, 1, FENCE_ID);
    return !code || fail(self, "ibv_post_send failed", strerror(code));
}

static void end_fence(struct rdma_lane *self)
{
    self->is_fencing = false;
    self->free_slots++;
    mesh_fence_pass(&self->lane, self->fence);
}

static bool reap_completions(struct rdma_lane *self)
{
    struct ibv_wc completions[POLL_BATCH];
    int count = ibv_poll_cq(self->pair->cq, POLL_BATCH, completions);
    if (count < 0)
        return fail(self, "ibv_poll_cq failed", "the completion queue is broken");
    for (int i = 0; i < count; i++) {
        if (completions[i].status != IBV_WC_SUCCESS)
            mesh_rdma_failure_note(&self->failure, &completions[i]);
        else if (completions[i].wr_id == FENCE_ID)
            end_fence(self);
        else
            complete_oldest(self);
    }
    return count;
}

static bool progress(struct mesh_lane *lane)
{
    struct rdma_lane *self = (struct rdma_lane *)lane;
    bool reaped = (lane->in_flight || self->is_fencing) && reap_completions(self);
    if (self->failure.at)
        return !mesh_rdma_failure_report(&self->failure, lane->link, self->rail, self->pair);
    bool fenced = begin_fence(self);
    return post_slices(self) || reaped || fenced;
}

static void post(struct mesh_lane *lane)
{
    post_slices((struct rdma_lane *)lane);
}

static void arm(struct mesh_lane *lane)
{
    struct rdma_lane *self = (struct rdma_lane *)lane;
    int code = mesh_rdma_queue_pair_arm(self->pair);
    if (code)
        fail(self, "ibv_req_notify_cq failed", strerror(code));
}

static void close_lane(struct mesh_lane *lane)
{
    mesh_rdma_queue_pair_close(((struct rdma_lane *)lane)->pair);
}

struct mesh_lane *mesh_rdma_lane(struct mesh_rdma_queue_pair *pair, unsigned rail)
{
    /* A slice within all these limits needs no more splitting for size, and each of its pieces
     * crosses at most one chunk boundary on each side. */
    uint64_t largest = MESH_MIN(MESH_MIN(pair->here.max_message, pair->there.max_message),
                                MESH_MIN(pair->here.chunk_bytes, pair->there.chunk_bytes));
    struct rdma_lane *self = mesh_alloc_zeroed(sizeof *self);
    self->pair = pair;
    self->rail = rail;
    self->free_slots = pair->send_slots;
    self->lane.ops = (struct mesh_lane_ops){progress, post, arm, NULL, close_lane};
    self->lane.fd = pair->channel->fd;
    self->lane.by_caller = self->lane.needs_fences = true;
    self->lane.depth = SLICES_IN_FLIGHT;
    self->lane.window = WINDOW;
    self->lane.slice_bytes = (uint32_t)MESH_MIN(SLICE_BYTES, largest);
    return &self->lane;
}
