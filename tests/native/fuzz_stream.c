/* Feeds arbitrary bytes, in arbitrary portions, to both ends of the stream protocol. */
#include <errno.h>

#include "rig.h"
#include "stream/stream.h"
#include "stream/wire.h"

enum { REGION_BYTES = 5000, FILL = 0x5a };

char sink[64 * MR_KIB]; /* not static, so that copies to it are not optimised away */

struct script {
    struct mr_pipe pipe;
    const uint8_t *bytes;
    size_t left, portion;
};

static ssize_t receive(struct mr_pipe *pipe, struct iovec *parts, unsigned count)
{
    struct script *script = (struct script *)pipe;
    size_t moved = 0, limit = MR_MIN(script->left, script->portion);
    for (unsigned i = 0; i < count && moved < limit; i++) {
        size_t length = MR_MIN(parts[i].iov_len, limit - moved);
        memcpy(parts[i].iov_base, script->bytes + moved, length);
        moved += length;
    }
    script->bytes += moved;
    script->left -= moved;
    return (ssize_t)moved;
}

/* Reads what it is given, so that a stray pointer is caught. */
static ssize_t swallow(struct mr_pipe *pipe, struct iovec *parts, unsigned count)
{

    size_t moved = 0, limit = MR_MIN(64 * ((struct script *)pipe)->portion, sizeof sink);
    for (unsigned i = 0; i < count && moved < limit; i++) {
        size_t length = MR_MIN(parts[i].iov_len, limit - moved);
        memcpy(sink + moved, parts[i].iov_base, length);
        moved += length;
    }
    return (ssize_t)moved;
}

static void close_script(struct mr_pipe *pipe)
{
    (void)pipe;
}

static int route(struct mr_link *link, const struct mr_plan *plan)
{
    (void)link, (void)plan;
    return MR_QUEUE_BULK;
}

static void pump_dry(struct mr_link *link)
{
    while (mr_lane_pump(link->lanes[0], false))
        continue;
}

static void add_server(struct mr_link *link, struct mr_pipe *pipe)
{
    struct mr_lane *lane = mr_stream_server(pipe);
    lane->caller_only = true;
    mr_link_add_lane(link, lane);
}

static void play_initiator(struct mr_link *link, struct mr_pipe *pipe)
{
    struct mr_engine *engine = link->peer->engine;
    engine->regions.last_id = 0; /* small ids are the ones that a fuzzer finds */
    struct mr_region *open = add_region(engine, REGION_BYTES, MR_READ | MR_WRITE, FILL);
    struct mr_region *readable = add_region(engine, REGION_BYTES, MR_READ, FILL);
    struct mr_region *private = add_region(engine, REGION_BYTES, 0, FILL);
    free(private->base); /* so that even a read of it is caught */

    add_server(link, pipe);
    pump_dry(link);
    discard_link(link);

    CHECK(is_filled(readable->base, REGION_BYTES, FILL));
    private->base = NULL;
    remove_region(open);
    remove_region(readable);
    remove_region(private);
}

static void add_client(struct mr_link *link, struct mr_pipe *pipe, uint32_t slice_bytes)
{
    struct mr_lane *lane = mr_stream_client(pipe, 3);
    lane->queues = 1u << MR_QUEUE_BULK;
    lane->caller_only = true;
    lane->depth = 4;
    lane->window = 4 * slice_bytes;
    lane->slice_bytes = slice_bytes;
    mr_link_add_lane(link, lane);
    link->peer->link = link->peer->newest_link = link;
}

static void play_target(struct mr_link *link, struct mr_pipe *pipe, unsigned turns_before_expiry)
{
    enum { PIECE = 10, PIECES = 7, TRANSFERS = 4 };
    struct mr_error error;
    add_client(link, pipe, 25);

    struct mr_region *local = add_region(link->peer->engine, 2 * PIECE * PIECES, 0, FILL);
    struct mr_remote *remote = mr_remote_adopt(link->peer, 1, "far", 1000, MR_READ | MR_WRITE);
    CHECK(mr_remote_bind(remote, link, NULL, 0, &error));
    struct mr_transfer *transfers[TRANSFERS];
    for (int i = 0; i < TRANSFERS; i++)
        transfers[i] = start_transfer(i % 2 ? MR_WRITE : MR_READ, local, remote, 0, 0, PIECE,
                                      PIECES, NULL, MR_NEVER);
    for (unsigned turn = 0; turn < turns_before_expiry; turn++)
        mr_lane_pump(link->lanes[0], false);
    for (int i = 0; i < TRANSFERS / 2; i++) {
        transfers[i]->deadline = 0;
        mr_transfer_expire(transfers[i], mr_now());
    }
    mr_lane_pump(link->lanes[0], false);
    for (int i = 0; i < TRANSFERS / 2 && !atomic_load(&link->failed); i++)
        CHECK(mr_transfer_is_done(transfers[i]));
    pump_dry(link);
    discard_link(link);

    for (int i = 0; i < TRANSFERS; i++) {
        CHECK(mr_transfer_is_done(transfers[i]));
        mr_transfer_unref(transfers[i]);
    }
    for (int gap = 0; gap < PIECES; gap++)
        CHECK(is_filled(local->base + (2 * gap + 1) * PIECE, PIECE, FILL));
    mr_remote_unref(remote);
    remove_region(local);
}

/* A fuzzer's inputs are too short for a padded frame, so here it chooses only the portions. */
static void play_long_frame(struct mr_link *link, struct script *script, bool is_request)
{
    enum { LONG = MR_WIRE_PAD_FROM };
    static uint8_t frame[MR_WIRE_PAD_TO + LONG];
    memset(frame, 0, MR_WIRE_PAD_TO);
    memset(frame + MR_WIRE_PAD_TO, FILL, LONG);
    script->bytes = frame;
    script->left = sizeof frame;

    struct mr_region *region = add_region(link->peer->engine, LONG, MR_WRITE, ~FILL);
    if (is_request) {
        struct mr_wire_request request = {MR_WRITE, 1, MR_NEVER};
        struct mr_wire_row row = {.region = region->id, .length = LONG, .count = 1};
        memcpy(frame, &request, sizeof request);
        memcpy(frame + sizeof request, &row, sizeof row);
        add_server(link, &script->pipe);
        pump_dry(link);
        discard_link(link);
    } else {
        struct mr_error error;
        add_client(link, &script->pipe, LONG);
        struct mr_remote *remote = mr_remote_adopt(link->peer, 1, "far", LONG, MR_READ);
        CHECK(mr_remote_bind(remote, link, NULL, 0, &error));
        struct mr_transfer *transfer =
            start_transfer(MR_READ, region, remote, 0, 0, LONG, 1, NULL, MR_NEVER);
        pump_dry(link);
        CHECK(mr_transfer_is_done(transfer));
        discard_link(link);
        mr_transfer_unref(transfer);
        mr_remote_unref(remote);
    }
    CHECK(is_filled(region->base, LONG, FILL));
    remove_region(region);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct mr_pipe_ops ops = {swallow, receive, NULL, close_script};
    static const struct mr_transport transport = {.route = route};
    static struct mr_engine *engine;
    if (!engine)
        engine = start_engine(1);
    if (size < 2)
        return 0;
    struct script script = {
        .pipe = {&ops, -1, false, data[0] & 2 ? 16 : 0, data[0] & 4 ? 64 : 1, 0},
        .bytes = data + 2,
        .left = size - 2,
        .portion = 1 + (size_t)data[1] * data[1],
    };
    struct mr_peer *peer = mr_peer_new(engine, "fuzzer");
    struct mr_link *link = mr_link_new(sizeof *link, &transport, peer);
    if (!script.left)
        play_long_frame(link, &script, data[0] & 1);
    else if (data[0] & 1)
        play_initiator(link, &script.pipe);
    else
        play_target(link, &script.pipe, data[0] >> 3);
    mr_peer_unref(peer);
    return 0;
}
