#include "bytestream/channel.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/socket.h"
#include "link/link.h"

#define PAUSE_TIME (30 * MESH_MICROSECOND)
enum { LONG_FRAME = MESH_MIB };

_Static_assert(MESH_CHANNEL_BATCH_BYTES + MESH_WIRE_MAX_BYTES <= MESH_STAGING_BYTES,
               "a batch must fit");

struct mesh_channel *mesh_channel_open(struct mesh_pipe *pipe, struct mesh_error *error)
{
    struct mesh_channel *channel = mesh_buffers_map(sizeof *channel, error);
    if (!channel) {
        pipe->ops->close(pipe);
        return NULL;
    }
    channel->pipe = pipe;
    return channel;
}

void mesh_channel_close(struct mesh_channel *channel)
{
    channel->pipe->ops->close(channel->pipe);
    mesh_staging_release(&channel->outgoing);
    mesh_staging_release(&channel->incoming);
    free(channel->unsent);
    mesh_buffers_unmap(channel, sizeof *channel);
}

bool mesh_channel_end_turn(struct mesh_channel *channel, struct mesh_lane *lane)
{
    int code = channel->error;
    if (code == ECONNRESET || code == EPIPE)
        mesh_link_fail(lane->link, MESH_CLOSED_BY_PEER);
    else if (code == EPROTO)
        mesh_link_fail(lane->link, "it sent a malformed data frame");
    else if (code == ENODEV)
        mesh_link_fail(lane->link, "here, %s", channel->gpu_error.message);
    else if (code)
        mesh_link_fail(lane->link, "a data lane failed: %s", mesh_socket_reason(code));
    return channel->moved;
}

static size_t note_result(struct mesh_channel *channel, ssize_t result)
{
    if (result < 0)
        channel->error = (int)-result;
    else if (result)
        channel->moved = true;
    return result < 0 ? 0 : (size_t)result;
}

static void add_part(struct mesh_channel *channel, unsigned gpu, char *bytes, size_t length)
{
    struct iovec *end = channel->parts + channel->part_count;
    channel->bytes_added += length;
    if (channel->has_device_parts) {
        channel->part_gpus[channel->part_count] = (uint8_t)gpu;
        channel->parts[channel->part_count++] = (struct iovec){bytes, length};
    } else if (channel->part_count && (char *)end[-1].iov_base + end[-1].iov_len == bytes) {
        end[-1].iov_len += length;
    } else {
        channel->parts[channel->part_count++] = (struct iovec){bytes, length};
    }
}

static void add_device_piece(struct mesh_channel *channel, unsigned gpu, char *bytes, size_t length)
{
    char *place = mesh_staging_fetch(&channel->outgoing, gpu, bytes, length);
    if (place) {
        add_part(channel, 0, place, length);
        channel->is_fetching = true;
        return;
    }
    if (!channel->has_device_parts) {
        channel->has_device_parts = true;
        channel->window_start = channel->window_end = 0;
        memset(channel->part_gpus, 0, channel->part_count);
    }
    add_part(channel, gpu, bytes, length);
}

static char *add_packed(struct mesh_channel *channel, size_t length)
{
    char *place = channel->send_buffer + channel->packed;
    channel->packed += length;
    add_part(channel, 0, place, length);
    return place;
}

char *mesh_channel_add_head(struct mesh_channel *channel, size_t length, uint64_t bytes)
{
    size_t padded = mesh_wire_padded(length, bytes);
    char *head = add_packed(channel, padded);
    memset(head + length, 0, padded - length);
    return head;
}

void mesh_channel_add_piece(struct mesh_channel *channel, unsigned gpu, char *bytes, size_t length)
{
    if (gpu) {
        add_device_piece(channel, gpu, bytes, length);
    } else if (length < channel->pipe->pack_below &&
               length <= MESH_CHANNEL_BUFFER - channel->packed) {
        memcpy(add_packed(channel, length), bytes, length);
    } else {
        add_part(channel, 0, bytes, length);
    }
}

static bool wait_for_copies(struct mesh_channel *channel, struct mesh_staging *staging)
{
    bool ok = mesh_copier_finish(staging->copier, &channel->gpu_error);
    if (!ok)
        channel->error = ENODEV;
    return ok;
}

static void finish_fetching(struct mesh_channel *channel)
{
    if (channel->is_fetching)
        channel->is_fetching = !wait_for_copies(channel, &channel->outgoing);
}

/* Copies the next `length` unsent bytes to host memory. */
static void gather(struct mesh_channel *channel, char *into, size_t length)
{
    for (unsigned i = channel->first_part; length; i++) {
        size_t part = MESH_MIN(length, channel->parts[i].iov_len);
        if (channel->has_device_parts && channel->part_gpus[i])
            mesh_copier_add(channel->outgoing.copier, 0, into, channel->part_gpus[i],
                            channel->parts[i].iov_base, part);
        else
            memcpy(into, channel->parts[i].iov_base, part);
        into += part;
        length -= part;
    }
    if (channel->has_device_parts)
        wait_for_copies(channel, &channel->outgoing);
}

static size_t send_through_window(struct mesh_channel *channel)
{
    /* A pipe may report bytes that it took before the window came into use, so the start can pass
     * the end. */
    if (channel->window_start >= channel->window_end) {
        channel->window_start = 0;
        channel->window_end =
            MESH_MIN(channel->bytes_added - channel->bytes_sent, sizeof channel->window);
        gather(channel, channel->window, channel->window_end);
        if (channel->error)
            return 0;
    }
    struct iovec rest = {channel->window + channel->window_start,
                         channel->window_end - channel->window_start};
    size_t sent = note_result(channel, channel->pipe->ops->send(channel->pipe, &rest, 1));
    channel->window_start += sent;
    return sent;
}

void mesh_channel_copy_unsent(struct mesh_channel *channel)
{
    finish_fetching(channel);
    size_t length = channel->bytes_added - channel->bytes_sent;
    char *copy = mesh_alloc_zeroed(length);
    gather(channel, copy, length);
    channel->has_device_parts = false;
    free(channel->unsent);
    channel->parts[0] = (struct iovec){channel->unsent = copy, length};
    channel->first_part = 0;
    channel->part_count = 1;
}

void mesh_channel_flush(struct mesh_channel *channel)
{
    finish_fetching(channel);
    if (mesh_channel_is_flushed(channel) || channel->error)
        return;
    struct mesh_pipe *pipe = channel->pipe;
    struct iovec *parts = channel->parts + channel->first_part;
    unsigned count = MESH_MIN(channel->part_count - channel->first_part, IOV_MAX);
    size_t sent = channel->has_device_parts
                      ? send_through_window(channel)
                      : note_result(channel, pipe->ops->send(pipe, parts, count));
    channel->bytes_sent += sent;
    if (mesh_channel_is_flushed(channel)) {
        channel->batch_start = channel->bytes_added;
        channel->packed = channel->first_part = channel->part_count = 0;
        channel->has_device_parts = false;
        if (channel->unsent)
            free(channel->unsent);
        channel->unsent = NULL;
        if (channel->outgoing.copier)
            mesh_staging_release(&channel->outgoing);
    } else {
        channel->first_part += mesh_iovec_advance(parts, sent);
    }
}

/* The pause counts as work, since a lane that slept now would not be woken for the bytes that have
 * already arrived. */
static bool is_paused(struct mesh_channel *channel)
{
    if (channel->paused_until && mesh_now() < channel->paused_until)
        return channel->moved = true;
    channel->paused_until = 0;
    return false;
}

static size_t receive(struct mesh_channel *channel, struct iovec *parts, unsigned count)
{
    if (!channel->may_receive || channel->error || is_paused(channel))
        return 0;
    channel->may_receive = false;
    size_t got = note_result(channel, channel->pipe->ops->receive(channel->pipe, parts, count));
    /* Taking each packet of a long frame as it comes slows the sender, so pause after a small
     * receive. A short frame, or the end of a long one, would only lose by that. */
    size_t worth = channel->pipe->worth_receiving;
    if (got && got < worth && channel->frame_bytes > LONG_FRAME &&
        channel->bytes_expected >= got + worth)
        channel->paused_until = mesh_now() + PAUSE_TIME;
    return got;
}

static void fill_receive_buffer(struct mesh_channel *channel, uint64_t wanted)
{
    if (!channel->may_receive)
        return;
    size_t held = channel->in_end - channel->in_start;
    if (held && channel->in_start)
        memmove(channel->receive_buffer, channel->receive_buffer + channel->in_start, held);
    struct iovec room = {channel->receive_buffer + held,
                         MESH_MIN(wanted + channel->pipe->read_ahead, MESH_CHANNEL_BUFFER - held)};
    channel->in_start = 0;
    channel->in_end = held + receive(channel, &room, 1);
}

const char *mesh_channel_peek(struct mesh_channel *channel, size_t length)
{
    if (channel->in_end - channel->in_start < length)
        fill_receive_buffer(channel, length - (channel->in_end - channel->in_start));
    return channel->in_end - channel->in_start >= length
               ? channel->receive_buffer + channel->in_start
               : NULL;
}

void mesh_channel_expect_with_gpu(struct mesh_channel *channel, unsigned gpu, char *target,
                                  size_t length)
{
    if (!channel->has_device_targets) {
        char *place = mesh_staging_expect(&channel->incoming, gpu, target, length,
                                          channel->frame_bytes + length);
        if (place) {
            mesh_channel_expect_on_host(channel, place, length);
            return;
        }
        channel->has_device_targets = true;
        memset(channel->target_gpus, 0, channel->target_count);
    }
    channel->target_gpus[channel->target_count] = (uint8_t)gpu;
    channel->targets[channel->target_count++] = (struct iovec){target, length};
    channel->bytes_expected += length;
    channel->frame_bytes += length;
}

static void unpack_receive_buffer(struct mesh_channel *channel)
{
    size_t length = MESH_MIN(channel->in_end - channel->in_start, channel->bytes_expected);
    const char *from = channel->receive_buffer + channel->in_start;
    struct iovec *target = channel->targets + channel->first_target;
    channel->in_start += length;
    channel->bytes_expected -= length;
    while (length) {
        size_t part = MESH_MIN(length, target->iov_len);
        unsigned gpu =
            channel->has_device_targets ? channel->target_gpus[target - channel->targets] : 0;
        if (gpu) {
            mesh_copier_add(channel->incoming.copier, gpu, target->iov_base, 0, from, part);
            target->iov_base = (char *)target->iov_base + part;
        } else if (target->iov_base) {
            target->iov_base = (char *)memcpy(target->iov_base, from, part) + part;
        }
        from += part;
        length -= part;
        target->iov_len -= part;
        target += !target->iov_len;
    }
    channel->first_target = (unsigned)(target - channel->targets);
    if (channel->has_device_targets) /* The next receive overwrites the buffer. */
        wait_for_copies(channel, &channel->incoming);
}

/* Receives straight into the targets, and whatever follows them into the empty receive buffer. */
static void receive_in_place(struct mesh_channel *channel)
{
    struct iovec *targets = channel->targets + channel->first_target;
    unsigned count = channel->target_count - channel->first_target;
    targets[count] = (struct iovec){channel->receive_buffer, channel->pipe->read_ahead};
    size_t got = receive(channel, targets, MESH_MIN(count + 1, IOV_MAX));
    size_t placed = MESH_MIN(got, channel->bytes_expected);
    channel->bytes_expected -= placed;
    channel->first_target += mesh_iovec_advance(targets, placed);
    channel->in_start = 0;
    channel->in_end = got - placed;
}

void mesh_channel_discard_rest(struct mesh_channel *channel)
{
    mesh_staging_release(&channel->incoming);
    channel->has_device_targets = false;
    channel->targets[0] = (struct iovec){NULL, channel->bytes_expected};
    channel->first_target = 0;
    channel->target_count = 1;
}

bool mesh_channel_scatter(struct mesh_channel *channel)
{
    unpack_receive_buffer(channel);
    if (channel->bytes_expected && channel->may_receive) {
        size_t count = channel->target_count - channel->first_target;
        if (channel->targets[channel->first_target].iov_base && !channel->has_device_targets &&
            channel->bytes_expected >= count * channel->pipe->pack_below) {
            receive_in_place(channel);
        } else {
            fill_receive_buffer(channel, channel->bytes_expected);
            unpack_receive_buffer(channel);
        }
    }
    if (channel->incoming.copier) {
        mesh_staging_advance(&channel->incoming, channel->frame_bytes - channel->bytes_expected);
        if (channel->bytes_expected || channel->error ||
            !wait_for_copies(channel, &channel->incoming))
            return false;
        mesh_staging_release(&channel->incoming);
        channel->has_device_targets = false;
    }
    if (channel->bytes_expected)
        return false;
    channel->frame_bytes = 0;
    channel->first_target = channel->target_count = 0;
    return true;
}
