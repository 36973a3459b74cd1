/* Mixes a peer's arbitrary questions and answers about leases with our own leases, leased
 * transfers, joins and cancels. This thread stands in for the monitor thread at the owner's end. */
#include <sys/socket.h>
#include <unistd.h>

#include "engine/join.h"
#include "harness.h"

enum { MAX_TRANSFERS = 32, LEASES = 4 };

struct step {
    uint8_t action, serial, choice, number;
};

static struct mesh_lease *leases[LEASES];
static bool is_revoked[LEASES];
static struct mesh_transfer *transfers[MAX_TRANSFERS];
static bool is_vouched_for[MAX_TRANSFERS]; /* The peer has said that the lease is live. */
static unsigned count;
static struct mesh_lease_owner owner;
static struct mesh_region *local;
static struct mesh_remote *remote;

static int route(struct mesh_link *link, const struct mesh_plan *plan)
{
    (void)link, (void)plan;
    return MESH_QUEUE_BULK;
}

static bool ask(struct mesh_link *link, struct step step)
{
    unsigned index = step.number % LEASES;
    struct mesh_lease_id id = leases[index]->id;
    id.secret ^= step.number / 128;
    uint32_t before = leases[index]->writers;
    bool is_sane = mesh_lease_owner_answer(
        &owner, link, (struct mesh_lease_question){step.serial, step.choice, id});
    CHECK(leases[index]->writers <= before || (!is_revoked[index] && step.number < 128));
    return is_sane;
}

static bool answer(struct mesh_link *link, struct step step)
{
    pthread_mutex_lock(&link->peer->lock);
    for (unsigned i = 0; i < count; i++)
        is_vouched_for[i] |=
            step.choice && transfers[i]->lease && transfers[i]->lease->serial == step.serial;
    pthread_mutex_unlock(&link->peer->lock);
    return mesh_lease_use_note_answer(link, (struct mesh_lease_answer){step.serial, step.choice});
}

static void submit(struct step step)
{
    transfers[count++] = start_transfer(step.choice % 2 ? MESH_WRITE : MESH_READ, local, remote, 0,
                                        0, step.number % 2, 1, NULL, MESH_NEVER, &leases[0]->id);
    CHECK(transfers[count - 1]);
}

static void join(struct mesh_context *context, struct step step)
{
    struct mesh_transfer *transfer = mesh_transfer_new_peerless(context);
    CHECK(mesh_join_init(transfer, 2));
    mesh_join_add_part(transfer, transfers[step.serial % count]);
    mesh_join_add_part(transfer, transfers[step.number % count]);
    mesh_join_start(transfer);
    transfers[count++] = transfer;
}

static void end(struct mesh_transfer *transfer, bool by_deadline)
{
    if (transfer->join)
        by_deadline ? mesh_join_expire(transfer) : (void)mesh_join_cancel(transfer);
    else
        mesh_transfer_cancel(transfer);
}

/* Returns false where the monitor thread would fail the link. */
static bool take(struct mesh_link *link, struct step step)
{
    struct mesh_context *context = link->peer->context;
    switch (step.action % 7) {
    case 0:
        return ask(link, step);
    case 1:
        return answer(link, step);
    case 2:
        mesh_lease_revoke(context, leases[step.number % LEASES]);
        is_revoked[step.number % LEASES] = true;
        break;
    case 3:
        mesh_lease_owner_review(&owner, mesh_now() + step.number * MESH_SECOND);
        break;
    case 4:
        submit(step);
        break;
    case 5:
        if (count)
            join(context, step);
        break;
    default:
        if (count)
            end(transfers[step.number % count], step.choice % 2);
    }
    return !atomic_load(&link->failed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct mesh_transport transport = {.route = route};
    struct mesh_error error;
    struct mesh_context *context = start_engine(1);
    struct mesh_peer *peer = mesh_peer_new(context, "fuzzer");
    struct mesh_link *link = mesh_link_new(sizeof *link, &transport, peer);
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    CHECK(mesh_monitor_start_link(link, sockets[0], NULL, 60 * MESH_SECOND, &error));
    local = add_region(context, 8, 0, 0);
    remote = mesh_remote_adopt(peer, 1, "lent", 8, MESH_READ | MESH_WRITE);
    CHECK(mesh_remote_unpack_rkey(remote, link, "", 0, &error));
    mesh_peer_attach(link);
    mesh_lease_owner_init(&owner, MESH_SECOND);
    for (int i = 0; i < LEASES; i++)
        CHECK((leases[i] = mesh_lease_new(context, 600 * MESH_SECOND, &error)));
    memset(is_revoked, 0, sizeof is_revoked);
    memset(is_vouched_for, 0, sizeof is_vouched_for);

    const struct step *step = (const struct step *)data, *last = step + size / sizeof *step;
    for (count = 0; step < last && count < MAX_TRANSFERS && take(link, *step);)
        step++;

    discard_link(link);
    mesh_lease_owner_review(&owner, mesh_now());
    CHECK(mesh_list_is_empty(&owner.writes));
    mesh_engine_stop(context);
    for (unsigned i = 0; i < count; i++) {
        CHECK(mesh_transfer_is_done(transfers[i]));
        CHECK(transfers[i]->error || transfers[i]->join || is_vouched_for[i]);
        mesh_transfer_unref(transfers[i]);
    }
    CHECK(!peer->leased.count);
    for (int i = 0; i < LEASES; i++) {
        CHECK(!mesh_lease_holds_memory(&context->leases, leases[i]));
        mesh_lease_unref(leases[i]);
    }
    remove_region(local);
    mesh_remote_unref(remote);
    discard_events(context);
    mesh_peer_unref(peer);
    mesh_context_unref(context);
    close(sockets[1]);
    return 0;
}
