/* The initiator's end of a stream: a request for each slice, and its reply. */
#include <errno.h>
#include <string.h>

#include "core/link.h"
#include "core/peer.h"
#include "stream/channel.h"

struct client {
    struct mr_lane lane;
    struct mr_channel *channel;
    uint32_t slice_pieces;
    bool is_receiving; /* the oldest slice's bytes are arriving */
};

static bool extends(struct mr_wire_row *row, uint64_t region, const struct mr_piece *piece)
{
    if (row->region != region || row->length != piece->length)
        return false;
    int64_t distance = (int64_t)(piece->remote_offset - row->offset);
    if (row->count == 1 && distance == (int32_t)distance)
        row->stride = (int32_t)distance;
    return distance == (int64_t)row->stride * row->count;
}

/* Evenly spaced pieces share a row, so a strided transfer stays compact on the wire. */
static uint32_t describe(const struct mr_slice *slice, struct mr_wire_row *rows)
{
    struct mr_wire_row *end = rows;
    struct mr_piece piece;
    for (struct mr_walk walk = mr_slice_walk(slice); mr_walk_next(&walk, &piece);) {
        uint64_t region = piece.pair->remote->id;
        if (end != rows && extends(end - 1, region, &piece))
            end[-1].count++;
        else
            *end++ =
                (struct mr_wire_row){region, piece.remote_offset, 0, (uint32_t)piece.length, 1};
    }
    return (uint32_t)(end - rows);
}

static void add_request(struct mr_channel *channel, struct mr_slice *slice, struct mr_link *link)
{
    char *head = mr_channel_next_head(channel);
    struct mr_wire_request request = {slice->op, 0,
                                      mr_clocks_convert(&link->clocks, slice->transfer->deadline)};
    request.rows = describe(slice, (struct mr_wire_row *)(head + sizeof request));
    memcpy(head, &request, sizeof request);
    mr_channel_add_head(channel, sizeof request + request.rows * sizeof(struct mr_wire_row),
                        request.op == MR_WRITE ? slice->bytes : 0);
    struct mr_piece piece;
    if (request.op == MR_WRITE)
        for (struct mr_walk walk = mr_slice_walk(slice); mr_walk_next(&walk, &piece);)
            mr_channel_add_memory(channel, piece.pair->local->gpu, mr_piece_local(&piece),
                                  piece.length);
    slice->mark = channel->bytes_added;
}

static void send_requests(struct client *client)
{
    struct mr_channel *channel = client->channel;
    struct mr_slice *slice;
    while (mr_channel_has_room(channel) &&
           (slice = mr_lane_take(&client->lane, client->slice_pieces)))
        add_request(channel, slice, client->lane.link);
    mr_channel_flush(channel);
}

static void expect_bytes(struct mr_channel *channel, const struct mr_slice *slice)
{
    if (!slice->transfer) {
        mr_channel_expect(channel, NULL, slice->bytes);
        return;
    }
    struct mr_piece piece;
    for (struct mr_walk walk = mr_slice_walk(slice); mr_walk_next(&walk, &piece);)
        mr_channel_expect_memory(channel, piece.pair->local->gpu, mr_piece_local(&piece),
                                 piece.length);
}

static void complete_refused(struct mr_lane *lane, struct mr_wire_reply reply)
{
    struct mr_error error;
    if (!mr_lane_oldest(lane)->transfer || reply.status == MR_WIRE_EXPIRED) {
        mr_fail_timed_out(&error, lane->link->peer);
        mr_lane_complete(lane, &error);
        return;
    }
    struct mr_walk walk = mr_slice_walk(mr_lane_oldest(lane));
    struct mr_piece piece = *walk.cursor.piece;
    while (mr_walk_next(&walk, &piece) && reply.piece--)
        continue;

    static const struct {
        enum mr_status status;
        const char *why;
    } refusals[] = {
        [MR_WIRE_NO_REGION] = {MR_STALE_REGION, "it is no longer registered"},
        [MR_WIRE_OUT_OF_BOUNDS] = {MR_OUT_OF_BOUNDS, "the range does not fit in it"},
        [MR_WIRE_DENIED] = {MR_ACCESS_DENIED, "its access mode does not allow that"},
    };
    mr_fail(&error, refusals[reply.status].status, "peer '%s' refused a transfer on '%s': %s",
            lane->link->peer->alias, piece.pair->remote->name, refusals[reply.status].why);
    mr_lane_complete(lane, &error);
}

/* Returns false when it has to wait for more bytes. */
static bool receive_reply(struct client *client, struct mr_slice *slice)
{
    struct mr_channel *channel = client->channel;
    if (!client->is_receiving) {
        struct mr_wire_reply reply;
        const char *head = mr_channel_peek(channel, sizeof reply);
        if (!head)
            return false;
        memcpy(&reply, head, sizeof reply);
        /* Believing a reply that beat its request would free bytes that are still being sent. */
        if (reply.status > MR_WIRE_EXPIRED || channel->bytes_sent < slice->mark) {
            channel->error = EPROTO;
            return false;
        }
        bool has_bytes = reply.status == MR_WIRE_OK && slice->op == MR_READ;
        size_t head_length = mr_wire_padded(sizeof reply, has_bytes ? slice->bytes : 0);
        if (!mr_channel_peek(channel, head_length))
            return false;
        mr_channel_consume(channel, head_length);
        if (reply.status != MR_WIRE_OK) {
            complete_refused(&client->lane, reply);
            return true;
        }
        if (has_bytes)
            expect_bytes(channel, slice);
    }
    client->is_receiving = !mr_channel_scatter(channel);
    if (!client->is_receiving)
        mr_lane_complete(&client->lane, NULL);
    return !client->is_receiving;
}

static bool pump(struct mr_lane *lane)
{
    struct client *client = (struct client *)lane;
    mr_channel_begin_turn(client->channel);
    send_requests(client);
    while (lane->in_flight && receive_reply(client, mr_lane_oldest(lane)))
        client->channel->moved = true;
    return mr_channel_end_turn(client->channel, lane);
}

static void post(struct mr_lane *lane)
{
    struct client *client = (struct client *)lane;
    mr_channel_begin_turn(client->channel);
    send_requests(client);
    /* A short send that did not fill the pipe brings no wake-up of its own. */
    if (!mr_channel_is_flushed(client->channel) && !atomic_load(&lane->borrowed))
        mr_lane_wake(lane);
    mr_channel_end_turn(client->channel, lane);
}

static void arm(struct mr_lane *lane)
{
    struct mr_pipe *pipe = ((struct client *)lane)->channel->pipe;
    pipe->ops->arm(pipe);
}

static void abandon(struct mr_lane *lane, struct mr_slice *slice)
{
    struct client *client = (struct client *)lane;
    if (client->is_receiving && slice == mr_lane_oldest(lane))
        mr_channel_discard_rest(client->channel);
    if (slice->op == MR_WRITE && client->channel->bytes_sent < slice->mark)
        mr_channel_copy_unsent(client->channel);
}

static void close_client(struct mr_lane *lane)
{
    mr_channel_close(((struct client *)lane)->channel);
}

struct mr_lane *mr_stream_client(struct mr_pipe *pipe, uint32_t slice_pieces)
{
    static const struct mr_lane_ops plain = {pump, post, NULL, abandon, close_client};
    static const struct mr_lane_ops armed = {pump, post, arm, abandon, close_client};
    struct mr_channel *channel = mr_channel_open(pipe);
    if (!channel)
        return NULL;
    struct client *client = mr_alloc_zeroed(sizeof *client);
    client->lane.ops = pipe->ops->arm ? &armed : &plain;
    client->lane.fd = pipe->fd;
    client->lane.fd_writes = pipe->fd_writes;
    client->channel = channel;
    client->slice_pieces = MR_MIN(slice_pieces, MR_WIRE_MAX_PIECES);
    return &client->lane;
}
