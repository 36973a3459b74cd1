/* Mixes a peer's arbitrary letters, answers and credit with our own sends, waits and cancels. */
#include <sys/socket.h>
#include <unistd.h>

#include "core/outbox.h"
#include "rig.h"

enum { MAX_TRANSFERS = 64 };

struct step {
    uint8_t action, kind, number, size, length;
};

static struct mr_transfer *transfers[MAX_TRANSFERS];
static char *buffers[MAX_TRANSFERS]; /* from malloc, so that AddressSanitizer guards them */
static unsigned count;

static bool deliver(struct mr_link *link, struct step step)
{
    struct mr_envelope envelope = {step.kind, step.number, step.size,
                                   step.action & 128 ? 0 : MR_NEVER};
    char *body = calloc(1, step.length);
    memcpy(body, &envelope, MR_MIN(sizeof envelope, step.length));
    bool is_sane = mr_inbox_deliver(link, body, step.length);
    free(body);
    return is_sane;
}

static void receive(struct mr_engine *engine, struct step step)
{
    struct mr_address address = {step.kind % MR_LETTER_RECALL, "fuzzer", step.number};
    transfers[count] = mr_transfer_new_idle(engine);
    transfers[count]->claims = address.kind == MR_LETTER_MESSAGE && step.length % 2;
    buffers[count] = malloc(step.size);
    mr_inbox_receive(transfers[count], address, buffers[count], step.size);
    count++;
}

static void post(struct mr_peer *peer, struct step step)
{
    struct mr_error error;
    struct mr_caller caller = {ignore_blocking};
    struct mr_transfer *transfer = transfers[count] = mr_transfer_new();
    buffers[count++] = NULL;
    CHECK(mr_plan_init(&transfer->plan, MR_READ, 0, 0, &error));
    transfer->letter =
        mr_letter_new((struct mr_envelope){step.kind % MR_LETTER_KINDS, 0, 0, 0}, "", 0);
    CHECK(mr_transfer_start(transfer, peer, &caller, &error));
}

static void let_go(struct mr_transfer *receiver, enum mr_claim_end how)
{
    mr_inbox_keep(receiver);
    mr_inbox_end_claim(receiver, how, NULL);
}

static void end(struct mr_transfer *transfer, uint8_t how)
{
    if (transfer->peer && how % 2)
        mr_transfer_expire(transfer, (transfer->deadline = 0) + mr_now());
    else if (transfer->peer)
        mr_transfer_cancel(transfer);
    else if (how % 4 == 0)
        mr_inbox_cancel(transfer);
    else if (!mr_transfer_is_done(transfer))
        mr_inbox_expire(transfer);
    else
        let_go(transfer, how % 2 ? MR_CLAIM_GIVE_BACK : MR_CLAIM_KEEP);
}

/* False where the monitor would end the link. */
static bool take(struct mr_link *link, struct step step)
{
    switch (step.action % 6) {
    case 0:
        return deliver(link, step);
    case 1:
        return mr_outbox_note_answer(
            link, &(struct mr_frame){MR_FRAME_ARRIVED, 4, (const char *)&(uint32_t){step.size}});
    case 2:
        return mr_outbox_add_credit(link, (struct mr_credit){step.kind, step.size});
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
    static const struct mr_transport transport;
    struct mr_engine *engine = start_engine(1);
    struct mr_peer *peer = mr_peer_new(engine, "fuzzer");
    struct mr_link *link = mr_link_new(sizeof *link, &transport, peer);
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    CHECK(mr_link_start(link, sockets[0], 60 * MR_SECOND, &(struct mr_error){0}));
    mr_peer_attach(link);
    engine->inbox.unread_limit = 8 * MR_LETTER_OVERHEAD;

    const struct step *step = (const struct step *)data, *last = step + size / sizeof *step;
    for (count = 0; step < last && count < MAX_TRANSFERS && take(link, *step);)
        step++;

    discard_link(link);
    mr_engine_stop(engine);
    for (unsigned i = 0; i < count; i++) {
        CHECK(mr_transfer_is_done(transfers[i]));
        if (!transfers[i]->peer)
            let_go(transfers[i], MR_CLAIM_DROP);
    }
    for (unsigned i = 0; i < count; i++) {
        mr_transfer_unref(transfers[i]);
        free(buffers[i]);
    }
    CHECK(mr_list_is_empty(&engine->inbox.trays));
    for (int kind = 0; kind < MR_LETTER_KINDS; kind++)
        CHECK(!engine->inbox.unread[kind]);
    discard_events(engine);
    mr_peer_unref(peer);
    mr_engine_unref(engine);
    close(sockets[1]);
    return 0;
}
