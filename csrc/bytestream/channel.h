/* A channel buffers the frames of wire.h over a pipe, for both the client and the server. Small
 * pieces are packed into its buffers. Large ones go straight between the pipe and a region, which
 * must stay acquired meanwhile. */
#pragma once

#include "bytestream/pipe.h"
#include "bytestream/staging.h"
#include "bytestream/wire.h"
#include "link/lane.h"

enum {
    MESH_CHANNEL_BUFFER = 320 * MESH_KIB,
    /* Frames are sent together until there are this many bytes or parts. */
    MESH_CHANNEL_BATCH_BYTES = 64 * MESH_KIB,
    MESH_CHANNEL_BATCH_PARTS = 256,
    MESH_CHANNEL_MAX_PARTS = MESH_CHANNEL_BATCH_PARTS + MESH_WIRE_MAX_PIECES + 2,
    MESH_CHANNEL_WINDOW = 128 * MESH_KIB,
};

struct mesh_channel {
    struct mesh_pipe *pipe;
    int error; /* An errno value. Once it is set, the pipe is not used again. */
    bool moved, may_receive;
    uint64_t paused_until; /* the end of a pause in receiving, or 0 */

    uint64_t bytes_added, bytes_sent;
    uint64_t batch_start; /* `bytes_added` when everything had last been sent */
    size_t packed;
    unsigned first_part, part_count;
    char *unsent; /* from malloc, or null; see mesh_channel_copy_unsent */

    size_t in_start, in_end;
    /* what is left of the incoming frame, and its whole size */
    uint64_t bytes_expected, frame_bytes;
    unsigned first_target, target_count;

    /* Without a staging buffer, parts and targets may be device memory. Such targets are filled
     * from the receive buffer, and such parts are sent by way of `window`. */
    bool has_device_parts, has_device_targets;
    size_t window_start, window_end; /* the next bytes to send, if `has_device_parts` */

    struct iovec parts[MESH_CHANNEL_MAX_PARTS];
    struct iovec targets[MESH_WIRE_MAX_PIECES + 1];
    struct mesh_staging outgoing, incoming;
    bool is_fetching;            /* The copies of `outgoing` have not been waited for yet. */
    struct mesh_error gpu_error; /* the cause, if `error` is ENODEV */
    char send_buffer[MESH_CHANNEL_BUFFER], receive_buffer[MESH_CHANNEL_BUFFER];
    /* These are valid only with `has_device_parts`, and with `has_device_targets`. */
    uint8_t part_gpus[MESH_CHANNEL_MAX_PARTS], target_gpus[MESH_WIRE_MAX_PIECES + 1];
    char window[MESH_CHANNEL_WINDOW];
};

/* Takes over the pipe in any case. The channel is large, but only the pages that traffic touches
 * become resident. */
struct mesh_channel *mesh_channel_open(struct mesh_pipe *pipe, struct mesh_error *error);
void mesh_channel_close(struct mesh_channel *channel);

/* A turn makes at most one receive and one send, so that no lane keeps its thread for long. */
static inline void mesh_channel_begin_turn(struct mesh_channel *channel)
{
    channel->moved = false;
    channel->may_receive = true;
}

/* Fails the lane's link if the pipe broke. Returns whether the turn moved anything. */
bool mesh_channel_end_turn(struct mesh_channel *channel, struct mesh_lane *lane);

static inline bool mesh_channel_has_room(const struct mesh_channel *channel)
{
    return channel->bytes_added - channel->batch_start < MESH_CHANNEL_BATCH_BYTES &&
           channel->part_count < MESH_CHANNEL_BATCH_PARTS;
}

static inline bool mesh_channel_is_flushed(const struct mesh_channel *channel)
{
    return channel->bytes_sent == channel->bytes_added;
}

/* Returns where the next head will lie, so that it can be written before its length is known. */
static inline char *mesh_channel_next_head(struct mesh_channel *channel)
{
    return channel->send_buffer + channel->packed;
}

/* When the channel has room, one frame may be added: first its head, and then pieces that total
 * `bytes`. Here and below, `gpu` is the device that holds a piece, or 0 for the host. */
char *mesh_channel_add_head(struct mesh_channel *channel, size_t length, uint64_t bytes);
void mesh_channel_add_piece(struct mesh_channel *channel, unsigned gpu, char *bytes, size_t length);
void mesh_channel_flush(struct mesh_channel *channel);
/* Copies everything that is unsent, so that the memory of the added pieces is not touched again. */
void mesh_channel_copy_unsent(struct mesh_channel *channel);

/* Returns the next `length` bytes, which may be unaligned, without consuming them. Returns null if
 * they have not all arrived. */
const char *mesh_channel_peek(struct mesh_channel *channel, size_t length);

static inline void mesh_channel_consume(struct mesh_channel *channel, size_t length)
{
    channel->in_start += length;
}

/* The part of mesh_channel_expect that is for a frame with device memory in it. */
void mesh_channel_expect_with_gpu(struct mesh_channel *channel, unsigned gpu, char *target,
                                  size_t length);

static inline void mesh_channel_expect_on_host(struct mesh_channel *channel, char *target,
                                               size_t length)
{
    struct iovec *end = channel->targets + channel->target_count;
    if (channel->target_count && target &&
        (uintptr_t)end[-1].iov_base + end[-1].iov_len == (uintptr_t)target)
        end[-1].iov_len += length;
    else
        channel->targets[channel->target_count++] = (struct iovec){target, length};
    channel->bytes_expected += length;
    channel->frame_bytes += length;
}

/* Says where the next bytes of one frame belong. A null target discards them. */
static inline void mesh_channel_expect(struct mesh_channel *channel, unsigned gpu, char *target,
                                       size_t length)
{
    if (gpu || channel->has_device_targets)
        mesh_channel_expect_with_gpu(channel, gpu, target, length);
    else
        mesh_channel_expect_on_host(channel, target, length);
}

/* Discards the rest of the frame. Afterwards its targets are not touched again. */
void mesh_channel_discard_rest(struct mesh_channel *channel);

/* Receives into the expected targets. Returns true once all their bytes are in place. */
bool mesh_channel_scatter(struct mesh_channel *channel);
