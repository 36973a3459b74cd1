/* Mixes a peer's arbitrary letters, answers and credit with our own sends, waits and cancels. */
#include <sys/socket.h>
#include <unistd.h>

#include "link/outbox.h"
#include "rig.h"

enum { MAX_TRANSFERS = 64 };

struct step {
    uint8_t action, kind, number, size, length;
};

static struct mesh_transfer *transfers[MAX_TRANSFERS];
static char *buffers[MAX_TRANSFERS]; /* from malloc, so that AddressSanitizer guards them */
static unsigned count;

static bool deliver(struct mesh_link *link, struct step step)
{
    struct mesh_am_header envelope = {step.kind, step.number, step.size,
                                      step.action & 128 ? 0 : MESH_NEVER};
    char *body = calloc(1, step.length);
    memcpy(body, &envelope, MESH_MIN(sizeof envelope, step.length));
    bool is_sane = mesh_inbox_deliver(link, body, step.length);
    free(body);
    return is_sane;
}

static void receive(struct mesh_engine *engine, struct step step)
{
    struct mesh_address address = {step.kind % MESH_AM_RNDV_CANCEL, "fuzzer", step.number};
    transfers[count] = mesh_transfer_new_idle(engine);
    transfers[count]->claims = address.kind == MESH_AM_MESSAGE && step.length % 2;
    buffers[count] = malloc(step.size);
    mesh_inbox_receive(transfers[count], address, buffers[count], step.size);
    count++;
}

static void post(struct mesh_peer *peer, struct step step)
{
    struct mesh_error error;
    struct mesh_caller caller = {ignore_blocking};
    struct mesh_transfer *transfer = transfers[count] = mesh_transfer_new();
    buffers[count++] = NULL;
    CHECK(mesh_plan_init(&transfer->plan, MESH_READ, 0, 0, &error));
    transfer->am = mesh_am_new((struct mesh_am_header){step.kind % MESH_AM_KINDS, 0, 0, 0}, "", 0);
    CHECK(mesh_transfer_start(transfer, peer, &caller, &error));
}

static void let_go(struct mesh_transfer *receiver, enum mesh_claim_end how)
{
    mesh_inbox_keep(receiver);
    mesh_inbox_end_claim(receiver, how, NULL);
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

/* False where the monitor would end the link. */
static bool take(struct mesh_link *link, struct step step)
{
    switch (step.action % 6) {
    case 0:
        return deliver(link, step);
    case 1:
        return mesh_outbox_note_answer(
            link,
            &(struct mesh_frame){MESH_FRAME_ARRIVED, 4, (const char *)&(uint32_t){step.size}});
    case 2:
        return mesh_outbox_add_credit(link, (struct mesh_credit){step.kind, step.size});
    case 3:
        receive(link->peer->engine, step);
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
    struct mesh_engine *engine = start_engine(1);
    struct mesh_peer *peer = mesh_peer_new(engine, "fuzzer");
    struct mesh_link *link = mesh_link_new(sizeof *link, &transport, peer);
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    CHECK(mesh_link_start(link, sockets[0], 60 * MESH_SECOND, &(struct mesh_error){0}));
    mesh_peer_attach(link);
    engine->inbox.unread_limit = 8 * MESH_AM_OVERHEAD;

    const struct step *step = (const struct step *)data, *last = step + size / sizeof *step;
    for (count = 0; step < last && count < MAX_TRANSFERS && take(link, *step);)
        step++;

    discard_link(link);
    mesh_engine_stop(engine);
    for (unsigned i = 0; i < count; i++) {
        CHECK(mesh_transfer_is_done(transfers[i]));
        if (!transfers[i]->peer)
            let_go(transfers[i], MESH_CLAIM_DROP);
    }
    for (unsigned i = 0; i < count; i++) {
        mesh_transfer_unref(transfers[i]);
        free(buffers[i]);
    }
    CHECK(mesh_list_is_empty(&engine->inbox.trays));
    for (int kind = 0; kind < MESH_AM_KINDS; kind++)
        CHECK(!engine->inbox.unread[kind]);
    discard_events(engine);
    mesh_peer_unref(peer);
    mesh_engine_unref(engine);
    close(sockets[1]);
    return 0;
}
