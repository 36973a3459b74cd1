/* Threads submit, join, notify, wait, poll and cancel on two engines while regions and leases are
 * revoked and links are torn down under them. It is meant for the sanitizers.
 *
 *   stress tcp|tls|shm|mapped ROUNDS */
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "engine/join.h"
#include "harness.h"
#include "transports/shm/liveness.h"
#include "transports/shm/shared.h"
#include "transports/shm/shm.h"
#include "transports/tcp/tcp.h"

enum { WORKERS = 4, SHARE = 3 * MESH_MIB, FILL = 0x77, TRANSFERS_PER_ROUND = 150 };
enum { ANSWERS_PER_ROUND = 400 };

struct side {
    struct mesh_context *context;
    struct mesh_peer *peer;
    struct mesh_link *link;
};

static struct side sides[2];
static struct mesh_region *local;
static struct mesh_remote *remote;
static atomic_uint successes, notified, collected;
static atomic_bool is_over;
static int arena = -1; /* if open, it holds the source, as for `agent.empty` */
static bool encrypts;

/* Makes the two ends of a socket. If `encrypts`, their TLS handshake is over. */
static void open_sockets(struct mesh_tcp_socket ends[2])
{
    static const char key[MESH_TLS_KEY_BYTES] = "known to both ends";
    struct mesh_error error;
    int fds[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
    for (int i = 0; i < 2; i++) {
        ends[i] = (struct mesh_tcp_socket){fds[i], encrypts ? mesh_tls_new(key, !i, &error) : NULL};
        CHECK(ends[i].tls || !encrypts);
    }
    /* The client has finished at its second turn, and the server at its own. */
    for (int turn = 0; encrypts && turn < 4; turn++)
        CHECK(mesh_tls_handshake(ends[turn % 2].tls, fds[turn % 2]) == turn / 2);
}

static void open_tcp(void)
{
    struct mesh_error error;
    for (int i = 0; i < 2; i++)
        sides[i].link = mesh_tcp_link_new(sides[i].peer);
    for (int pair = 0; pair < 3; pair++) {
        struct mesh_tcp_socket there[2], back[2];
        open_sockets(there);
        open_sockets(back);
        CHECK(mesh_tcp_add_sockets(sides[0].link, there[0], back[0], &error));
        CHECK(mesh_tcp_add_sockets(sides[1].link, back[1], there[1], &error));
        for (int i = 0; i < 2; i++)
            close(there[i].fd), close(back[i].fd);
    }
}

static void open_shm(struct mesh_liveness *liveness)
{
    struct mesh_error error;
    int sockets[2], probe_error;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    for (int i = 0; i < 2; i++) {
        struct mesh_shm_link *link;
        CHECK(mesh_shm_link_new(sides[i].peer, &link, &error));
        CHECK(mesh_shm_link_send(link, sockets[i], "", 1, liveness->fd,
                                 arena < 0 ? liveness->fd : arena, &error));
        sides[i].link = &link->link;
    }
    for (int i = 0; i < 2; i++)
        CHECK(mesh_shm_link_join((struct mesh_shm_link *)sides[i].link, sockets[i], &probe_error,
                                 &error));
    close(sockets[0]), close(sockets[1]);
}

static void start_links(struct mesh_region *source)
{
    struct mesh_error error;
    struct mesh_tcp_socket control[2];
    open_sockets(control);
    for (int i = 0; i < 2; i++)
        CHECK(mesh_monitor_start_link(sides[i].link, control[i].fd, control[i].tls,
                                      MESH_MILLISECOND, &error));
    void *packed;
    size_t length;
    CHECK(mesh_link_pack_rkey(sides[1].link, source, &packed, &length, &error));
    remote = mesh_remote_adopt(sides[0].peer, source->id, "source", source->length, source->access);
    CHECK(mesh_remote_unpack_rkey(remote, sides[0].link, packed, length, &error));
    free(packed);
    mesh_peer_attach(sides[0].link);
    mesh_peer_attach(sides[1].link);
}

static void finish(struct mesh_transfer *transfer, unsigned manner)
{
    struct mesh_caller caller = {ignore_blocking};
    if (manner == 0)
        transfer->join ? mesh_join_cancel(transfer) : mesh_transfer_cancel(transfer);
    if (manner == 1)
        mesh_transfer_watch(transfer);
    if (manner == 2)
        mesh_transfer_leave_unattended(transfer);
    for (uint64_t deadline = mesh_now() + 30 * MESH_SECOND; !mesh_transfer_is_done(transfer);) {
        CHECK(mesh_now() < deadline);
        mesh_transfer_wait(transfer, 30 * MESH_SECOND, &caller);
    }
}

/* Returns a join of the part alone, and takes over the part. */
static struct mesh_transfer *join(struct mesh_transfer *part, bool notifies, uint64_t deadline)
{
    struct mesh_transfer *transfer = mesh_transfer_new_peerless(sides[0].context);
    CHECK(mesh_join_init(transfer, 2));
    mesh_join_add_part(transfer, part);
    if (notifies) {
        struct mesh_transfer *notification = mesh_transfer_new(NULL);
        CHECK(mesh_plan_init(&notification->plan, MESH_READ, 0, 0, NULL));
        notification->am = mesh_am_new((struct mesh_am_header){0}, "", 0);
        mesh_join_add_notification(transfer, sides[0].peer, notification);
    }
    transfer->deadline = deadline;
    mesh_join_start(transfer);
    mesh_transfer_unref(part);
    return transfer;
}

/* Some leases run out, or are revoked, while their transfer is under way. */
static struct mesh_lease *lend(unsigned *seed)
{
    uint64_t length =
        rand_r(seed) % 2 ? 60 * MESH_SECOND : (uint64_t)rand_r(seed) % MESH_MILLISECOND;
    struct mesh_lease *lease = mesh_lease_new(sides[1].context, length, NULL);
    CHECK(lease);
    return lease;
}

static void take_back(struct mesh_lease *lease)
{
    mesh_lease_revoke(sides[1].context, lease);
    for (uint64_t deadline = mesh_now() + 30 * MESH_SECOND;
         !mesh_lease_await_writers(lease, deadline);)
        CHECK(mesh_now() < deadline);
}

/* Reads use one half of a worker's share of the source, and writes the other. */
static void *work(void *argument)
{
    static const struct {
        int64_t length;
        size_t count;
    } shapes[] = {{8, 1}, {8, 1}, {8, 1}, {100, 40}, {300, 2000}, {20000, 30}, {SHARE / 2, 1}};
    int64_t start = (intptr_t)argument * SHARE;
    unsigned seed = (unsigned)mesh_now();
    for (;;) {
        size_t shape = (size_t)rand_r(&seed) % MESH_COUNT(shapes);
        size_t length = (size_t)shapes[shape].length;
        bool writes = rand_r(&seed) % 3 == 0;
        bool notifies = rand_r(&seed) % 3 == 0;
        /* A notification may arrive just as its transfer times out, which would spoil the count. */
        bool has_deadline = !notifies && rand_r(&seed) % 4 == 0;
        uint64_t deadline =
            has_deadline ? mesh_now() + (uint64_t)rand_r(&seed) % MESH_MILLISECOND : MESH_NEVER;
        memset(local->base + start, 0, length);
        bool is_joined = rand_r(&seed) % 4 == 0;
        struct mesh_lease *lease = lend(&seed);
        bool is_leased = rand_r(&seed) % 3 == 0;
        struct mesh_transfer *transfer = start_transfer(
            writes ? MESH_WRITE : MESH_READ, local, remote, start, start + writes * SHARE / 2,
            shapes[shape].length, shapes[shape].count,
            notifies && !is_joined ? mesh_am_new((struct mesh_am_header){0}, "", 0) : NULL,
            is_joined ? MESH_NEVER : deadline, is_leased ? &lease->id : NULL);
        if (transfer && is_joined)
            transfer = join(transfer, notifies, deadline);
        if (rand_r(&seed) % 4 == 0)
            take_back(lease);
        if (transfer)
            finish(transfer, (unsigned)rand_r(&seed) % 8);
        take_back(lease);
        mesh_lease_unref(lease);
        if (!transfer)
            return NULL; /* the region has been revoked, or the peer has ended */
        if (!transfer->error) {
            CHECK(writes || is_filled(local->base + start, length, FILL));
            successes++;
            notified += notifies;
        }
        mesh_transfer_unref(transfer);
    }
}

/* Receives notifications. Its waits are brief, so that cancelling them races with arrivals. */
static void *collect(void *context)
{
    struct mesh_caller caller = {ignore_blocking};
    while (!is_over) {
        struct mesh_transfer *receive = mesh_transfer_new_peerless(context);
        mesh_inbox_receive(receive, (struct mesh_match_key){.kind = MESH_AM_NOTIFICATION}, NULL, 0);
        mesh_transfer_wait(receive, 200 * MESH_MICROSECOND, &caller);
        if (mesh_transfer_is_done(receive) || !mesh_inbox_cancel(receive)) {
            mesh_inbox_commit(receive);
            collected++;
        }
        mesh_transfer_unref(receive);
    }
    return NULL;
}

static void send_immediate(struct mesh_peer *peer)
{
    struct mesh_error error;
    struct mesh_caller caller = {ignore_blocking};
    struct mesh_transfer *transfer = mesh_transfer_new(NULL);
    CHECK(mesh_plan_init(&transfer->plan, MESH_READ, 0, 0, NULL));
    transfer->am = mesh_am_new((struct mesh_am_header){.kind = MESH_AM_IMMEDIATE}, "", 0);
    CHECK(mesh_transfer_start(transfer, peer, &caller, &error));
    mesh_transfer_unref(transfer);
}

/* Two of these threads answer each other's immediates, so that dialogues begin and end. */
static void *converse(void *argument)
{
    struct side *side = argument;
    for (int turn = 0; turn < ANSWERS_PER_ROUND; turn++) {
        if (side == sides)
            send_immediate(side->peer);
        struct mesh_transfer *receive = mesh_transfer_new_peerless(side->context);
        mesh_inbox_receive(receive, (struct mesh_match_key){MESH_AM_IMMEDIATE, "other", 0}, NULL,
                           0);
        finish(receive, turn % 100 ? 3 : 2);
        mesh_inbox_commit(receive);
        mesh_transfer_unref(receive);
        if (side != sides)
            send_immediate(side->peer);
    }
    return NULL;
}

static void revoke_and_await(struct mesh_region *source)
{
    struct mesh_events *events = &sides[1].context->events;
    mesh_control_send(&sides[1].link->control, MESH_FRAME_REVOKE, &source->id, sizeof source->id);
    for (bool released = false; !released;) {
        struct pollfd doorbell = {events->doorbell, POLLIN, 0};
        CHECK(poll(&doorbell, 1, 30000) == 1);
        struct mesh_event *event = mesh_events_take(events);
        released = event->kind == MESH_EVENT_RELEASED;
        free(event);
    }
}

static struct mesh_region *add_source(void)
{
    struct mesh_region *source =
        add_region(sides[1].context, WORKERS * SHARE, MESH_READ | MESH_WRITE, FILL);
    if (arena >= 0) {
        struct mesh_error error;
        void *mapping = mesh_shared_map(arena, 0, source->length, true, &error);
        CHECK(mapping);
        munmap(memset(mapping, FILL, source->length), source->length);
        source->arena_offset = 0;
    }
    return source;
}

static void play_round(struct mesh_liveness *liveness, int ending)
{
    for (int i = 0; i < 2; i++)
        sides[i].peer = mesh_peer_new(sides[i].context, "other");
    liveness ? open_shm(liveness) : open_tcp();
    struct mesh_region *source = add_source();
    start_links(source);

    pthread_t workers[WORKERS], talkers[2];
    for (int i = 0; i < 2; i++)
        CHECK(!pthread_create(&talkers[i], NULL, converse, &sides[i]));
    if (ending == 2) /* Only without the workers are the answers prompt. */
        pthread_join(talkers[0], NULL);
    successes = 0;
    for (intptr_t i = 0; i < WORKERS; i++)
        CHECK(!pthread_create(&workers[i], NULL, work, (void *)i));
    for (uint64_t deadline = mesh_now() + 60 * MESH_SECOND; successes < TRANSFERS_PER_ROUND;) {
        CHECK(mesh_now() < deadline);
        usleep(1000);
    }

    for (int i = ending == 2; i < 2; i++)
        pthread_join(talkers[i], NULL);
    if (ending == 0)
        revoke_and_await(source);
    struct mesh_error gone;
    mesh_fail(&gone, MESH_PEER_UNAVAILABLE, "gone");
    for (int i = 0; i < 2; i++) {
        struct side *side = &sides[(i + ending) % 2];
        mesh_link_fail(side->link, "the round is over");
        mesh_link_close(side->link);
        mesh_peer_end(side->peer, &gone);
    }
    CHECK(mesh_link_is_quiesced(sides[1].link));
    remove_region(source);
    for (int i = 0; i < WORKERS; i++)
        pthread_join(workers[i], NULL);
    mesh_remote_unref(remote);
    for (int i = 0; i < 2; i++) {
        mesh_link_unref(sides[i].link);
        mesh_peer_unref(sides[i].peer);
        discard_events(sides[i].context);
    }
}

int main(int count, char **arguments)
{
    CHECK(count == 3);
    struct mesh_error error;
    struct mesh_liveness *liveness = NULL;
    if ((encrypts = !strcmp(arguments[1], "tls")))
        CHECK(mesh_tls_load(NULL, &error));
    else if (strcmp(arguments[1], "tcp"))
        CHECK((liveness = mesh_liveness_start(&error)));
    if (!strcmp(arguments[1], "mapped"))
        CHECK((arena = mesh_shared_create("arena", WORKERS * SHARE, &error)) >= 0);
    sides[0].context = start_engine(2);
    sides[1].context = start_engine(1); /* so that no two threads race on the payload itself */
    local = add_region(sides[0].context, WORKERS * SHARE, 0, 0);
    pthread_t collector;
    CHECK(!pthread_create(&collector, NULL, collect, sides[1].context));
    for (int round = 0; round < atoi(arguments[2]); round++)
        play_round(liveness, round % 3);
    for (uint64_t deadline = mesh_now() + 30 * MESH_SECOND; collected < notified; usleep(1000))
        CHECK(mesh_now() < deadline);
    is_over = true;
    pthread_join(collector, NULL);
    CHECK(notified);
    remove_region(local);
    for (int i = 0; i < 2; i++) {
        mesh_engine_stop(sides[i].context);
        mesh_context_unref(sides[i].context);
    }
    if (liveness)
        mesh_liveness_stop(liveness);
    return 0;
}
