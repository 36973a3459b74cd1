#include "bytestream/client.h"

#include <errno.h>
#include <string.h>

#include "bytestream/channel.h"
#include "link/link.h"
#include "link/peer.h"

struct client {
    struct mesh_lane lane;
    struct mesh_channel *channel;
    uint32_t slice_pieces;
    bool is_receiving; /* The oldest slice's bytes are arriving. */
};

static bool extends(struct mesh_wire_stride_run *stride_run, uint64_t region,
                    const struct mesh_piece *piece)
{
    if (stride_run->region != region || stride_run->length != piece->length)
        return false;
    int64_t distance = (int64_t)(piece->remote_offset - stride_run->offset);
    if (stride_run->count == 1 && distance == (int32_t)distance)
        stride_run->stride = (int32_t)distance;
    return distance == (int64_t)stride_run->stride * stride_run->count;
}

/* Writes a request's descriptors, and returns their number. Evenly spaced pieces share a stride
 * run, so a strided transfer stays compact on the wire. */
static uint32_t describe(const struct mesh_slice *slice, struct mesh_wire_stride_run *stride_runs)
{
    struct mesh_wire_stride_run *end = stride_runs;
    struct mesh_piece piece;
    for (struct mesh_iter iter = mesh_slice_iter(slice); mesh_iter_next(&iter, &piece);) {
        uint64_t region = piece.pair->remote->id;
        if (end != stride_runs && extends(end - 1, region, &piece))
            end[-1].count++;
        else
            *end++ = (struct mesh_wire_stride_run){region, piece.remote_offset, 0,
                                                   (uint32_t)piece.length, 1};
    }
    return (uint32_t)(end - stride_runs);
}

static void add_request(struct mesh_channel *channel, struct mesh_slice *slice,
                        struct mesh_link *link)
{
    char *head = mesh_channel_next_head(channel);
    struct mesh_wire_request request = {
        slice->op, 0, mesh_clocks_convert(&link->clocks, slice->transfer->deadline)};
    request.stride_runs = describe(slice, (struct mesh_wire_stride_run *)(head + sizeof request));
    memcpy(head, &request, sizeof request);
    mesh_channel_add_head(
        channel, sizeof request + request.stride_runs * sizeof(struct mesh_wire_stride_run),
        request.op == MESH_WRITE ? slice->bytes : 0);
    struct mesh_piece piece;
    if (request.op == MESH_WRITE)
        for (struct mesh_iter iter = mesh_slice_iter(slice); mesh_iter_next(&iter, &piece);)
            mesh_channel_add_piece(channel, piece.pair->local->gpu, mesh_piece_local(&piece),
                                   piece.length);
    slice->transport_data = channel->bytes_added;
}

static void send_requests(struct client *client)
{
    struct mesh_channel *channel = client->channel;
    struct mesh_slice *slice;
    while (mesh_channel_has_room(channel) &&
           (slice = mesh_lane_take(&client->lane, client->slice_pieces)))
        add_request(channel, slice, client->lane.link);
    mesh_channel_flush(channel);
}

static void expect_bytes(struct mesh_channel *channel, const struct mesh_slice *slice)
{
    if (!slice->transfer) {
        mesh_channel_expect(channel, 0, NULL, slice->bytes);
        return;
    }
    struct mesh_piece piece;
    for (struct mesh_iter iter = mesh_slice_iter(slice); mesh_iter_next(&iter, &piece);)
        mesh_channel_expect(channel, piece.pair->local->gpu, mesh_piece_local(&piece),
                            piece.length);
}

static void complete_refused(struct mesh_lane *lane, struct mesh_wire_reply reply)
{
    struct mesh_error error;
    if (!mesh_lane_oldest(lane)->transfer || reply.status == MESH_WIRE_EXPIRED) {
        mesh_fail_timed_out(&error, lane->link->peer);
        mesh_lane_complete(lane, &error);
        return;
    }
    struct mesh_iter iter = mesh_slice_iter(mesh_lane_oldest(lane));
    struct mesh_piece piece = *iter.cursor.piece;
    while (mesh_iter_next(&iter, &piece) && reply.piece--)
        continue;

    static const struct {
        enum mesh_status status;
        const char *why;
    } refusals[] = {
        [MESH_WIRE_NO_REGION] = {MESH_STALE_REGION, "it is no longer registered"},
        [MESH_WIRE_OUT_OF_BOUNDS] = {MESH_OUT_OF_BOUNDS, "the range does not fit in it"},
        [MESH_WIRE_DENIED] = {MESH_ACCESS_DENIED, "its access mode does not allow that"},
    };
    mesh_fail(&error, refusals[reply.status].status, "peer '%s' refused a transfer on '%s': %s",
              lane->link->peer->alias, piece.pair->remote->name, refusals[reply.status].why);
    mesh_lane_complete(lane, &error);
}

/* Returns false when it has to wait for more bytes. */
static bool receive_reply(struct client *client, struct mesh_slice *slice)
{
    struct mesh_channel *channel = client->channel;
    if (!client->is_receiving) {
        struct mesh_wire_reply reply;
        const char *head = mesh_channel_peek(channel, sizeof reply);
        if (!head)
            return false;
        memcpy(&reply, head, sizeof reply);
        /* Believing a reply that came before its request was sent would free bytes that are still
         * being sent. `transport_data` is where the request ends in the stream. */
        if (reply.status > MESH_WIRE_EXPIRED || channel->bytes_sent < slice->transport_data) {
            channel->error = EPROTO;
            return false;
        }
        bool has_bytes = reply.status == MESH_WIRE_OK && slice->op == MESH_READ;
        size_t head_length = mesh_wire_padded(sizeof reply, has_bytes ? slice->bytes : 0);
        if (!mesh_channel_peek(channel, head_length))
            return false;
        mesh_channel_consume(channel, head_length);
        if (reply.status != MESH_WIRE_OK) {
            complete_refused(&client->lane, reply);
            return true;
        }
        if (has_bytes)
            expect_bytes(channel, slice);
    }
    client->is_receiving = !mesh_channel_scatter(channel);
    if (!client->is_receiving)
        mesh_lane_complete(&client->lane, NULL);
    return !client->is_receiving;
}

static bool progress(struct mesh_lane *lane)
{
    struct client *client = (struct client *)lane;
    mesh_channel_begin_turn(client->channel);
    send_requests(client);
    while (lane->in_flight && receive_reply(client, mesh_lane_oldest(lane)))
        client->channel->moved = true;
    return mesh_channel_end_turn(client->channel, lane);
}

static void post(struct mesh_lane *lane)
{
    struct client *client = (struct client *)lane;
    mesh_channel_begin_turn(client->channel);
    send_requests(client);
    /* A short send that did not fill the pipe causes no wake-up, so ask for one. */
    if (!mesh_channel_is_flushed(client->channel) && !atomic_load(&lane->pollable.borrowed))
        mesh_lane_wake(lane);
    mesh_channel_end_turn(client->channel, lane);
}

static void arm(struct mesh_lane *lane)
{
    struct mesh_pipe *pipe = ((struct client *)lane)->channel->pipe;
    pipe->ops->arm(pipe);
}

static void abandon(struct mesh_lane *lane, struct mesh_slice *slice)
{
    struct client *client = (struct client *)lane;
    if (client->is_receiving && slice == mesh_lane_oldest(lane))
        mesh_channel_discard_rest(client->channel);
    if (slice->op == MESH_WRITE && client->channel->bytes_sent < slice->transport_data)
        mesh_channel_copy_unsent(client->channel);
}

static void close_client(struct mesh_lane *lane)
{
    mesh_channel_close(((struct client *)lane)->channel);
}

struct mesh_lane *mesh_bytestream_client(struct mesh_pipe *pipe, uint32_t slice_pieces,
                                         struct mesh_error *error)
{
    struct mesh_channel *channel = mesh_channel_open(pipe, error);
    if (!channel)
        return NULL;
    struct client *client = mesh_alloc_zeroed(sizeof *client);
    client->lane.ops =
        (struct mesh_lane_ops){progress, post, pipe->ops->arm ? arm : NULL, abandon, close_client};
    client->lane.fd = pipe->fd;
    client->lane.fd_writes = pipe->fd_writes;
    client->channel = channel;
    client->slice_pieces = MESH_MIN(slice_pieces, MESH_WIRE_MAX_PIECES);
    return &client->lane;
}
