/* Feeds arbitrary bytes, in arbitrary portions, to both ends of the stream protocol. */
#include <errno.h>

#include "bytestream/client.h"
#include "bytestream/server.h"
#include "bytestream/wire.h"
#include "harness.h"

enum { REGION_BYTES = 5000, FILL = 0x5a };

char sink[64 * MESH_KIB]; /* not static, so that copies to it are not optimised away */

struct script {
    struct mesh_pipe pipe;
    const uint8_t *bytes;
    size_t left, portion;
};

static ssize_t receive(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    struct script *script = (struct script *)pipe;
    size_t moved = 0, limit = MESH_MIN(script->left, script->portion);
    for (unsigned i = 0; i < count && moved < limit; i++) {
        size_t length = MESH_MIN(parts[i].iov_len, limit - moved);
        memcpy(parts[i].iov_base, script->bytes + moved, length);
        moved += length;
    }
    script->bytes += moved;
    script->left -= moved;
    return (ssize_t)moved;
}

/* Reads what it is given, so that a stray pointer is caught. */
static ssize_t swallow(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    size_t moved = 0, limit = MESH_MIN(64 * ((struct script *)pipe)->portion, sizeof sink);
    for (unsigned i = 0; i < count && moved < limit; i++) {
        size_t length = MESH_MIN(parts[i].iov_len, limit - moved);
        memcpy(sink + moved, parts[i].iov_base, length);
        moved += length;
    }
    return (ssize_t)moved;
}

static void close_script(struct mesh_pipe *pipe)
{
    (void)pipe;
}

static int route(struct mesh_link *link, const struct mesh_plan *plan)
{
    (void)link, (void)plan;
    return MESH_QUEUE_BULK;
}

static bool take_turn(struct mesh_link *link)
{
    struct mesh_pollable *pollable = &link->lanes[0]->pollable;
    return pollable->ops->progress(pollable, false);
}

static void progress_until_idle(struct mesh_link *link)
{
    while (take_turn(link))
        continue;
}

static void add_server(struct mesh_link *link, struct mesh_pipe *pipe)
{
    struct mesh_lane *lane = mesh_bytestream_server(pipe, NULL);
    lane->caller_only = true;
    mesh_link_add_lane(link, lane);
}

static void play_initiator(struct mesh_link *link, struct mesh_pipe *pipe)
{
    struct mesh_context *context = link->peer->context;
    context->regions.last_id = 0; /* small ids are the ones that a fuzzer finds */
    struct mesh_region *open = add_region(context, REGION_BYTES, MESH_READ | MESH_WRITE, FILL);
    struct mesh_region *readable = add_region(context, REGION_BYTES, MESH_READ, FILL);
    struct mesh_region *private = add_region(context, REGION_BYTES, 0, FILL);
    free(private->base); /* so that even a read of it is caught */

    add_server(link, pipe);
    progress_until_idle(link);
    discard_link(link);

    CHECK(is_filled(readable->base, REGION_BYTES, FILL));
    private->base = NULL;
    remove_region(open);
    remove_region(readable);
    remove_region(private);
}

static void add_client(struct mesh_link *link, struct mesh_pipe *pipe, uint32_t slice_bytes)
{
    struct mesh_lane *lane = mesh_bytestream_client(pipe, 3, NULL);
    lane->queues = 1u << MESH_QUEUE_BULK;
    lane->caller_only = true;
    lane->depth = 4;
    lane->window = 4 * slice_bytes;
    lane->slice_bytes = slice_bytes;
    mesh_link_add_lane(link, lane);
    link->peer->link = link->peer->newest_link = link;
}

static void play_target(struct mesh_link *link, struct mesh_pipe *pipe,
                        unsigned turns_before_expiry)
{
    enum { PIECE = 10, PIECES = 7, TRANSFERS = 4 };
    struct mesh_error error;
    add_client(link, pipe, 25);

    struct mesh_region *local = add_region(link->peer->context, 2 * PIECE * PIECES, 0, FILL);
    struct mesh_remote *remote =
        mesh_remote_adopt(link->peer, 1, "far", 1000, MESH_READ | MESH_WRITE);
    CHECK(mesh_remote_unpack_rkey(remote, link, NULL, 0, &error));
    struct mesh_transfer *transfers[TRANSFERS];
    for (int i = 0; i < TRANSFERS; i++)
        transfers[i] = start_transfer(i % 2 ? MESH_WRITE : MESH_READ, local, remote, 0, 0, PIECE,
                                      PIECES, NULL, MESH_NEVER, NULL);
    for (unsigned turn = 0; turn < turns_before_expiry; turn++)
        take_turn(link);
    for (int i = 0; i < TRANSFERS / 2; i++) {
        transfers[i]->deadline = 0;
        mesh_transfer_expire(transfers[i], mesh_now());
    }
    take_turn(link);
    for (int i = 0; i < TRANSFERS / 2 && !atomic_load(&link->failed); i++)
        CHECK(mesh_transfer_is_done(transfers[i]));
    progress_until_idle(link);
    discard_link(link);

    for (int i = 0; i < TRANSFERS; i++) {
        CHECK(mesh_transfer_is_done(transfers[i]));
        mesh_transfer_unref(transfers[i]);
    }
    for (int gap = 0; gap < PIECES; gap++)
        CHECK(is_filled(local->base + (2 * gap + 1) * PIECE, PIECE, FILL));
    mesh_remote_unref(remote);
    remove_region(local);
}

/* A fuzzer's inputs are too short for a padded frame, so here it chooses only the portions. */
static void play_long_frame(struct mesh_link *link, struct script *script, bool is_request)
{
    enum { LONG = MESH_WIRE_PAD_FROM };
    static uint8_t frame[MESH_WIRE_PAD_TO + LONG];
    memset(frame, 0, MESH_WIRE_PAD_TO);
    memset(frame + MESH_WIRE_PAD_TO, FILL, LONG);
    script->bytes = frame;
    script->left = sizeof frame;

    struct mesh_region *region = add_region(link->peer->context, LONG, MESH_WRITE, ~FILL);
    if (is_request) {
        struct mesh_wire_request request = {MESH_WRITE, 1, MESH_NEVER};
        struct mesh_wire_stride_run stride_run = {.region = region->id, .length = LONG, .count = 1};
        memcpy(frame, &request, sizeof request);
        memcpy(frame + sizeof request, &stride_run, sizeof stride_run);
        add_server(link, &script->pipe);
        progress_until_idle(link);
        discard_link(link);
    } else {
        struct mesh_error error;
        add_client(link, &script->pipe, LONG);
        struct mesh_remote *remote = mesh_remote_adopt(link->peer, 1, "far", LONG, MESH_READ);
        CHECK(mesh_remote_unpack_rkey(remote, link, NULL, 0, &error));
        struct mesh_transfer *transfer =
            start_transfer(MESH_READ, region, remote, 0, 0, LONG, 1, NULL, MESH_NEVER, NULL);
        progress_until_idle(link);
        CHECK(mesh_transfer_is_done(transfer));
        discard_link(link);
        mesh_transfer_unref(transfer);
        mesh_remote_unref(remote);
    }
    CHECK(is_filled(region->base, LONG, FILL));
    remove_region(region);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct mesh_pipe_ops ops = {swallow, receive, NULL, close_script};
    static const struct mesh_transport transport = {.route = route};
    static struct mesh_context *context;
    if (!context)
        context = start_engine(1);
    if (size < 2)
        return 0;
    struct script script = {
        .pipe = {&ops, -1, false, data[0] & 2 ? 16 : 0, data[0] & 4 ? 64 : 1, 0},
        .bytes = data + 2,
        .left = size - 2,
        .portion = 1 + (size_t)data[1] * data[1],
    };
    struct mesh_peer *peer = mesh_peer_new(context, "fuzzer");
    struct mesh_link *link = mesh_link_new(sizeof *link, &transport, peer);
    if (!script.left)
        play_long_frame(link, &script, data[0] & 1);
    else if (data[0] & 1)
        play_initiator(link, &script.pipe);
    else
        play_target(link, &script.pipe, data[0] >> 3);
    mesh_peer_unref(peer);
    return 0;
}
