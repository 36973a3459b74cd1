#include "bytestream/server.h"

#include <errno.h>
#include <string.h>

#include "bytestream/channel.h"
#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"

/* The regions that stay acquired because the channel points into them. */
struct acquired {
    unsigned count;
    struct mesh_region *regions[MESH_CHANNEL_BATCH_PARTS + MESH_WIRE_MAX_PIECES];
};

struct server {
    struct mesh_lane lane;
    struct mesh_channel *channel;
    bool is_receiving;              /* A write's bytes are arriving. */
    struct mesh_wire_reply verdict; /* the reply that this write will get */
    uint64_t expires;
    struct acquired sending, receiving;
    struct place {
        char *first;
        unsigned gpu;
    } places[MESH_WIRE_MAX_PIECES]; /* where each stride run of the current request starts */
};

static void release(struct acquired *acquired)
{
    while (acquired->count)
        mesh_region_release(acquired->regions[--acquired->count]);
}

static bool has_withdrawn(const struct acquired *acquired)
{
    for (unsigned i = 0; i < acquired->count; i++)
        if (atomic_load(&acquired->regions[i]->withdrawn))
            return true;
    return false;
}

static struct mesh_region *acquire(struct server *server, struct acquired *acquired, uint64_t id)
{
    if (acquired->count && acquired->regions[acquired->count - 1]->id == id)
        return acquired->regions[acquired->count - 1];
    struct mesh_region *region =
        mesh_regions_acquire(&server->lane.link->peer->context->regions, id);
    if (region)
        acquired->regions[acquired->count++] = region;
    return region;
}

/* If a stride run's first and last pieces are in range, so are those between. */
static bool fits(const struct mesh_wire_stride_run *stride_run, const struct mesh_region *region)
{
    uint64_t stride = (uint64_t)(int64_t)stride_run->stride;
    bool ok = mesh_range_fits(stride_run->offset, stride_run->length, region->length) &&
              mesh_range_fits(stride_run->offset + stride * (stride_run->count - 1u),
                              stride_run->length, region->length);
    for (uint64_t i = 0; ok && region->elements && i < stride_run->count; i++)
        ok = mesh_elements_cover(region->elements, stride_run->offset + i * stride,
                                 stride_run->length);
    return ok;
}

static struct mesh_wire_reply check(struct server *server, struct mesh_wire_request request,
                                    const struct mesh_wire_stride_run *stride_runs)
{
    struct acquired *acquired = request.op == MESH_READ ? &server->sending : &server->receiving;
    for (uint32_t i = 0, piece = 0; i < request.stride_runs; piece += stride_runs[i++].count) {
        struct mesh_region *region = acquire(server, acquired, stride_runs[i].region);
        if (!region)
            return (struct mesh_wire_reply){MESH_WIRE_NO_REGION, piece};
        if (!(region->access & request.op))
            return (struct mesh_wire_reply){MESH_WIRE_DENIED, piece};
        if (!fits(&stride_runs[i], region))
            return (struct mesh_wire_reply){MESH_WIRE_OUT_OF_BOUNDS, piece};
        server->places[i] = (struct place){region->base + stride_runs[i].offset, region->gpu};
    }
    return (struct mesh_wire_reply){MESH_WIRE_OK, 0};
}

/* Returns false if the stride runs exceed the protocol's limits. */
static bool sum_lengths(const struct mesh_wire_stride_run *stride_runs, uint32_t count,
                        uint64_t *sum)
{
    uint64_t pieces = 0, bytes = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!stride_runs[i].length || !stride_runs[i].count)
            return false;
        pieces += stride_runs[i].count;
        bytes += (uint64_t)stride_runs[i].length * stride_runs[i].count;
    }
    *sum = bytes;
    return pieces <= MESH_WIRE_MAX_PIECES && bytes <= MESH_WIRE_MAX_BYTES;
}

static void send_stride_run(struct mesh_channel *channel,
                            const struct mesh_wire_stride_run *stride_run, struct place place)
{
    for (int64_t i = 0; i < stride_run->count; i++) {
        if (!place.gpu && i + MESH_PREFETCH_AHEAD < stride_run->count &&
            stride_run->length < channel->pipe->pack_below)
            mesh_prefetch(place.first + (i + MESH_PREFETCH_AHEAD) * stride_run->stride,
                          stride_run->length);
        mesh_channel_add_piece(channel, place.gpu, place.first + i * stride_run->stride,
                               stride_run->length);
    }
}

/* If `place` has no address, the bytes are discarded. */
static void expect_stride_run(struct mesh_channel *channel,
                              const struct mesh_wire_stride_run *stride_run, struct place place)
{
    for (int64_t i = 0; i < stride_run->count; i++)
        mesh_channel_expect(channel, place.gpu,
                            place.first ? place.first + i * stride_run->stride : NULL,
                            stride_run->length);
}

static void add_reply(struct mesh_channel *channel, struct mesh_wire_reply reply, uint64_t bytes)
{
    memcpy(mesh_channel_add_head(channel, sizeof reply, bytes), &reply, sizeof reply);
}

static bool malformed(struct mesh_channel *channel)
{
    channel->error = EPROTO;
    return false;
}

/* This and finish_write return false when they have to wait for more bytes. */
static bool begin_request(struct server *server)
{
    struct mesh_channel *channel = server->channel;
    struct mesh_wire_request request;
    const char *head = mesh_channel_peek(channel, sizeof request);
    if (!head)
        return false;
    memcpy(&request, head, sizeof request);
    if ((request.op != MESH_READ && request.op != MESH_WRITE) ||
        request.stride_runs > MESH_WIRE_MAX_PIECES)
        return malformed(channel);
    size_t head_length = sizeof request + request.stride_runs * sizeof(struct mesh_wire_stride_run);
    if (!(head = mesh_channel_peek(channel, head_length)))
        return false;
    uint64_t bytes;
    if (!sum_lengths((const struct mesh_wire_stride_run *)(head + sizeof request),
                     request.stride_runs, &bytes))
        return malformed(channel);
    head_length = mesh_wire_padded(head_length, request.op == MESH_WRITE ? bytes : 0);
    if (!(head = mesh_channel_peek(channel, head_length)))
        return false;
    const struct mesh_wire_stride_run *stride_runs =
        (const struct mesh_wire_stride_run *)(head + sizeof request);

    struct mesh_wire_reply verdict = check(server, request, stride_runs);
    bool allowed = verdict.status == MESH_WIRE_OK;
    if (request.op == MESH_READ) {
        add_reply(channel, verdict, allowed ? bytes : 0);
        for (uint32_t i = 0; allowed && i < request.stride_runs; i++)
            send_stride_run(channel, &stride_runs[i], server->places[i]);
    } else {
        for (uint32_t i = 0; i < request.stride_runs; i++)
            expect_stride_run(channel, &stride_runs[i],
                              allowed ? server->places[i] : (struct place){0});
        server->verdict = verdict;
        server->expires = request.expires;
        server->is_receiving = true;
    }
    mesh_channel_consume(channel, head_length);
    return true;
}

/* Whether more of a write may be taken in now. link/heartbeat.h has the rules. */
static bool may_receive(struct server *server)
{
    if (server->verdict.status != MESH_WIRE_OK)
        return true;
    uint64_t now = mesh_now();
    if (now < server->expires)
        return now < atomic_load(&server->lane.link->clocks.permit_end);
    mesh_channel_discard_rest(server->channel);
    server->verdict.status = MESH_WIRE_EXPIRED;
    return true;
}

static bool finish_write(struct server *server)
{
    if (!may_receive(server) || !mesh_channel_scatter(server->channel))
        return false;
    server->is_receiving = false;
    release(&server->receiving);
    add_reply(server->channel, server->verdict, 0);
    return true;
}

static bool can_reply(const struct server *server)
{
    return mesh_channel_has_room(server->channel) &&
           server->sending.count < MESH_CHANNEL_BATCH_PARTS;
}

static bool progress(struct mesh_lane *lane)
{
    struct server *server = (struct server *)lane;
    struct mesh_channel *channel = server->channel;
    mesh_channel_begin_turn(channel);
    while (can_reply(server) && (server->is_receiving ? finish_write : begin_request)(server))
        channel->moved = true;
    mesh_channel_flush(channel);
    bool is_flushed = mesh_channel_is_flushed(channel);
    /* A peer that has stopped reading must not keep a region from ending. */
    bool must_let_go = !is_flushed && has_withdrawn(&server->sending);
    if (must_let_go)
        mesh_channel_copy_unsent(channel);
    if (is_flushed || must_let_go)
        release(&server->sending);
    atomic_store_explicit(&lane->pollable.busy, server->is_receiving || !is_flushed,
                          memory_order_relaxed);
    return mesh_channel_end_turn(channel, lane);
}

static void arm(struct mesh_lane *lane)
{
    struct mesh_pipe *pipe = ((struct server *)lane)->channel->pipe;
    pipe->ops->arm(pipe);
}

static void close_server(struct mesh_lane *lane)
{
    struct server *server = (struct server *)lane;
    mesh_channel_close(server->channel);
    release(&server->sending);
    release(&server->receiving);
}

struct mesh_lane *mesh_bytestream_server(struct mesh_pipe *pipe, struct mesh_error *error)
{
    struct mesh_channel *channel = mesh_channel_open(pipe, error);
    if (!channel)
        return NULL;
    struct server *server = mesh_alloc_zeroed(sizeof *server);
    server->lane.ops = (struct mesh_lane_ops){
        .progress = progress, .arm = pipe->ops->arm ? arm : NULL, .close = close_server};
    server->lane.fd = pipe->fd;
    server->lane.fd_writes = pipe->fd_writes;
    server->lane.lingers = true;
    server->channel = channel;
    return &server->lane;
}
