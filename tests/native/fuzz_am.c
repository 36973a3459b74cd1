/* Mixes a peer's arbitrary active messages, acks and credit with our own sends, waits and
 * cancels. */
#include <sys/socket.h>
#include <unistd.h>

#include "engine/am_arrival.h"
#include "harness.h"
#include "link/outbox.h"

enum { MAX_TRANSFERS = 64 };

struct step {
    uint8_t action, kind, number, size, length;
};

static struct mesh_transfer *transfers[MAX_TRANSFERS];
static char *buffers[MAX_TRANSFERS]; /* from malloc, so that AddressSanitizer guards them */
static unsigned count;

static bool deliver(struct mesh_link *link, struct step step)
{
    struct mesh_am_header header = {step.kind, step.number, step.size,
                                    step.action & 128 ? 0 : MESH_NEVER};
    char *body = calloc(1, step.length);
    memcpy(body, &header, MESH_MIN(sizeof header, step.length));
    bool is_sane = mesh_am_deliver(link, body, step.length);
    free(body);
    return is_sane;
}

static void post_receive(struct mesh_context *context, struct step step)
{
    struct mesh_match_key key = {step.kind % MESH_AM_RNDV_CANCEL, "fuzzer", step.number};
    transfers[count] = mesh_transfer_new_peerless(context);
    transfers[count]->claims = key.kind == MESH_AM_MESSAGE && step.length % 2;
    buffers[count] = malloc(step.size);
    mesh_inbox_receive(transfers[count], key, buffers[count], step.size);
    count++;
}

static void post(struct mesh_peer *peer, struct step step)
{
    struct mesh_error error;
    struct mesh_caller caller = {ignore_blocking};
    struct mesh_transfer *transfer = transfers[count] = mesh_transfer_new(NULL);
    buffers[count++] = NULL;
    CHECK(mesh_plan_init(&transfer->plan, MESH_READ, 0, 0, &error));
    transfer->am = mesh_am_new((struct mesh_am_header){step.kind % MESH_AM_KINDS, 0, 0, 0}, "", 0);
    CHECK(mesh_transfer_start(transfer, peer, &caller, &error));
}

static void let_go(struct mesh_transfer *receive, enum mesh_claim_end how)
{
    mesh_inbox_commit(receive);
    mesh_inbox_end_claim(receive, how, NULL);
}

static void end(struct mesh_transfer *transfer, uint8_t how)
{
    if (transfer->peer && how % 2)
        mesh_transfer_expire(transfer, (transfer->deadline = 0) + mesh_now());
    else if (transfer->peer)
        mesh_transfer_cancel(transfer);
    else if (how % 4 == 0)
        mesh_inbox_cancel(transfer);
    else if (!mesh_transfer_is_done(transfer))
        mesh_inbox_expire(transfer);
    else
        let_go(transfer, how % 2 ? MESH_CLAIM_GIVE_BACK : MESH_CLAIM_KEEP);
}

/* Returns false where the monitor thread would fail the link. */
static bool take(struct mesh_link *link, struct step step)
{
    switch (step.action % 6) {
    case 0:
        return deliver(link, step);
    case 1:
        return mesh_outbox_note_ack(link, step.size);
    case 2:
        return mesh_outbox_add_credit(link, (struct mesh_credit){step.kind, step.size});
    case 3:
        post_receive(link->peer->context, step);
        return true;
    case 4:
        post(link->peer, step);
        return true;
    default:
        if (count)
            end(transfers[step.number % count], step.size);
        return true;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct mesh_transport transport;
    struct mesh_context *context = start_engine(1);
    struct mesh_peer *peer = mesh_peer_new(context, "fuzzer");
    struct mesh_link *link = mesh_link_new(sizeof *link, &transport, peer);
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    CHECK(
        mesh_monitor_start_link(link, sockets[0], NULL, 60 * MESH_SECOND, &(struct mesh_error){0}));
    mesh_peer_attach(link);
    context->inbox->unread_limit = 8 * MESH_AM_OVERHEAD;

    const struct step *step = (const struct step *)data, *last = step + size / sizeof *step;
    for (count = 0; step < last && count < MAX_TRANSFERS && take(link, *step);)
        step++;

    discard_link(link);
    mesh_engine_stop(context);
    for (unsigned i = 0; i < count; i++) {
        CHECK(mesh_transfer_is_done(transfers[i]));
        if (!transfers[i]->peer)
            let_go(transfers[i], MESH_CLAIM_DROP);
    }
    for (unsigned i = 0; i < count; i++) {
        mesh_transfer_unref(transfers[i]);
        free(buffers[i]);
    }
    CHECK(mesh_list_is_empty(&context->inbox->queues.all));
    for (int kind = 0; kind < MESH_AM_KINDS; kind++)
        CHECK(!context->inbox->queues.unread[kind]);
    discard_events(context);
    mesh_peer_unref(peer);
    mesh_context_unref(context);
    close(sockets[1]);
    return 0;
}
