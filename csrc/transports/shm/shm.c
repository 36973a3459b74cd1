#include "transports/shm/shm.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "bytestream/client.h"
#include "bytestream/server.h"
#include "transports/shm/copy.h"
#include "transports/shm/gpu.h"
#include "transports/shm/gpu_mappings.h"
#include "transports/shm/route.h"
#include "transports/shm/shared.h"

enum { RING_SLICE_PIECES = 256, RING_SLICES_IN_FLIGHT = 64, DEVICE_SLICE_BYTES = 32 * MESH_MIB };

struct packed_rkey {
    uint64_t address;
    int64_t arena_offset;
    struct mesh_shm_gpu_packed_rkey device;
};

static void *pack_rkey(struct mesh_link *link, struct mesh_region *region, size_t *length)
{
    (void)link;
    struct packed_rkey packed = {(uintptr_t)region->base, region->arena_offset, {0}};
    if (region->gpu)
        mesh_shm_gpu_pack_rkey(region, &packed.device);
    *length = sizeof packed;
    return mesh_alloc_copy(&packed, sizeof packed);
}

static void release_rkey(struct mesh_rkey *base)
{
    struct mesh_shm_rkey *rkey = (struct mesh_shm_rkey *)base;
    if (rkey->mapping)
        munmap(rkey->mapping, rkey->length);
    if (rkey->device.mappings)
        mesh_shm_mappings_drop(rkey->device.mappings);
    free(rkey);
}

static struct mesh_rkey *unpack_rkey(struct mesh_link *base, const struct mesh_remote *remote,
                                     const void *bytes, size_t length, struct mesh_error *error)
{
    struct packed_rkey packed;
    if (length != sizeof packed) {
        mesh_fail(error, MESH_REGISTRATION_FAILED, "the packed rkey of '%s' is malformed",
                  remote->name);
        return NULL;
    }
    memcpy(&packed, bytes, sizeof packed);
    struct mesh_shm_rkey rkey = {
        {.release = release_rkey}, packed.address,           NULL, remote->length,
        remote->elements,          {.packed = packed.device}};
    if (packed.arena_offset >= 0 && remote->length) {
        rkey.mapping =
            mesh_shared_map(((struct mesh_shm_link *)base)->arena, (uint64_t)packed.arena_offset,
                            remote->length, remote->access & MESH_WRITE, error);
        if (!rkey.mapping) {
            if (error->status != MESH_OUT_OF_RESOURCES)
                error->status = MESH_REGISTRATION_FAILED;
            return NULL;
        }
    }
    return mesh_alloc_copy(&rkey, sizeof rkey);
}

static void close_link(struct mesh_link *base)
{
    struct mesh_shm_link *link = (struct mesh_shm_link *)base;
    if (link->own_guard)
        atomic_store(&link->own_guard->closed, 1);
    mesh_shm_hang_up(link);
    if (link->liveness)
        munmap((void *)link->liveness, sizeof *link->liveness);
    mesh_fd_close(&link->own_guard_fd);
    mesh_fd_close(&link->peers_doorbell);
    mesh_fd_close(&link->arena);
}

/* A peer that was killed leaves its marks in the guard. Its socket hangs up only when its last
 * thread is gone, which the liveness futex would not show. */
static bool has_hung_up(struct mesh_shm_link *link)
{
    return poll(&(struct pollfd){link->server_doorbell, POLLRDHUP, 0}, 1, 0) == 1;
}

bool mesh_shm_link_is_unmapped(struct mesh_shm_link *link)
{
    return !link->own_guard || (atomic_load(&link->own_guard->closed) &&
                                (!atomic_load(&link->own_guard->mappings) || has_hung_up(link)));
}

static bool is_quiesced(struct mesh_link *base)
{
    struct mesh_shm_link *link = (struct mesh_shm_link *)base;
    if (!link->own_guard)
        return true;
    if (!atomic_load(&link->own_guard->closed))
        return false;
    bool in_use = false;
    for (int slot = 0; slot < MESH_SHM_COPY_LANES; slot++)
        in_use |= atomic_load(&link->own_guard->slots[slot].in_use) != 0;
    return !in_use || has_hung_up(link);
}

static void destroy_link(struct mesh_link *base)
{
    struct mesh_shm_link *link = (struct mesh_shm_link *)base;
    if (link->own_guard)
        munmap(link->own_guard, sizeof *link->own_guard);
    if (link->guard)
        munmap(link->guard, sizeof *link->guard);
    mesh_fd_close(&link->server_doorbell);
}

bool mesh_shm_link_new(struct mesh_peer *peer, struct mesh_shm_link **made,
                       struct mesh_error *error)
{
    static const struct mesh_transport shm = {
        .route = mesh_shm_route,
        .move_at_once = mesh_shm_copy_at_once,
        .gpu_path = mesh_shm_gpu_path,
        .prepare = mesh_shm_gpu_prepare,
        .is_ready = mesh_shm_gpu_is_ready,
        .pack_rkey = pack_rkey,
        .unpack_rkey = unpack_rkey,
        .close = close_link,
        .is_quiesced = is_quiesced,
        .destroy = destroy_link,
    };
    struct mesh_shm_link *link = *made = mesh_link_new(sizeof *link, &shm, peer);
    link->server_doorbell = link->peers_doorbell = link->client_doorbell = link->arena = -1;
    atomic_init(&link->doorbell_users, 1);

    link->own_guard_fd = mesh_shared_create("meshrdma-guard", sizeof *link->own_guard, error);
    if (link->own_guard_fd < 0 || !(link->own_guard = mesh_shared_map(
                                        link->own_guard_fd, 0, sizeof *link->guard, true, error)))
        return false;
    link->own_guard->nonce_address = (uintptr_t)&link->own_guard->nonce;
    if (getentropy(&link->own_guard->nonce, sizeof link->own_guard->nonce))
        return mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "getentropy", errno);
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
        return mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "socketpair", errno);
    link->server_doorbell = mesh_fd_own(pair[0]);
    link->peers_doorbell = mesh_fd_own(pair[1]);
    return true;
}

bool mesh_shm_link_send(struct mesh_shm_link *link, int socket, const char *message, size_t length,
                        int liveness, int arena, struct mesh_error *error)
{
    const int fds[MESH_SHM_FDS] = {
        [MESH_SHM_GUARD] = link->own_guard_fd,
        [MESH_SHM_DOORBELL] = link->peers_doorbell,
        [MESH_SHM_LIVENESS] = liveness,
        [MESH_SHM_ARENA] = arena,
    };
    if (!mesh_fds_send(socket, message, length, fds, error))
        return false;
    mesh_fd_close(&link->own_guard_fd);
    mesh_fd_close(&link->peers_doorbell);
    return true;
}

/* Proves that both CMA calls work, and that `pid` is the process that owns the guard. */
static int probe_cma(pid_t pid, struct mesh_shm_guard *guard)
{
    uint64_t seen;
    struct iovec here = {&seen, sizeof seen};
    struct iovec there = {(void *)(uintptr_t)guard->nonce_address, sizeof seen};
    if (!pid)
        return ESRCH;
    if (process_vm_readv(pid, &here, 1, &there, 1, 0) < 0)
        return errno;
    if (seen != guard->nonce)
        return ESRCH;
    return process_vm_writev(pid, &here, 1, &there, 1, 0) < 0 ? errno : 0;
}

static void add_copy_lanes(struct mesh_link *link)
{
    struct mesh_lane *express = mesh_shm_copy_lane(0, true);
    express->queues = 1u << MESH_QUEUE_EXPRESS;
    express->by_caller = true;
    mesh_link_add_lane(link, express);

    /* A large copy is shared between the thread that waits for it and every progress thread. */
    for (unsigned i = 0; i <= link->peer->context->thread_count; i++) {
        struct mesh_lane *bulk = mesh_shm_copy_lane(1 + i, false);
        bulk->queues = 1u << MESH_QUEUE_BULK;
        bulk->by_caller = bulk->caller_only = i == 0;
        bulk->lingers = true;
        bulk->thread_index = i;
        mesh_link_add_lane(link, bulk);
    }

    struct mesh_lane *device = mesh_shm_copy_lane(MESH_SHM_COPY_LANES - 1, false);
    device->queues = 1u << MESH_QUEUE_DEVICE_EXPRESS | 1u << MESH_QUEUE_DEVICE_BULK;
    device->by_caller = true;
    device->window = device->slice_bytes = DEVICE_SLICE_BYTES;
    mesh_link_add_lane(link, device);
}

static bool add_ring_lanes(struct mesh_shm_link *link, struct mesh_error *error)
{
    struct mesh_lane *client = mesh_bytestream_client(
        mesh_ring_pipe(&link->guard->duplex, MESH_RING_CLIENT, link->client_doorbell),
        RING_SLICE_PIECES, error);
    if (!client)
        return false;
    client->queues = 1u << MESH_QUEUE_RING_EXPRESS | 1u << MESH_QUEUE_RING_BULK;
    client->by_caller = true;
    client->depth = RING_SLICES_IN_FLIGHT;
    client->slice_bytes = MESH_RING_BYTES;
    client->window = 4 * MESH_RING_BYTES;
    mesh_link_add_lane(&link->link, client);

    struct mesh_lane *server = mesh_bytestream_server(
        mesh_ring_pipe(&link->own_guard->duplex, MESH_RING_SERVER, link->server_doorbell), error);
    if (server)
        mesh_link_add_lane(&link->link, server);
    return server;
}

bool mesh_shm_link_join(struct mesh_shm_link *link, int socket, int *probe_error,
                        struct mesh_error *error)
{
    int fds[MESH_SHM_FDS];
    if (!mesh_fds_peek(socket, fds, error))
        return false;
    link->arena = fds[MESH_SHM_ARENA];
    link->client_doorbell = fds[MESH_SHM_DOORBELL];
    link->guard = mesh_shared_map(fds[MESH_SHM_GUARD], 0, sizeof *link->guard, true, error);
    if (link->guard)
        link->liveness =
            mesh_shared_map(fds[MESH_SHM_LIVENESS], 0, sizeof *link->liveness, false, error);
    mesh_fd_close(&fds[MESH_SHM_GUARD]);
    mesh_fd_close(&fds[MESH_SHM_LIVENESS]);
    if (!link->liveness)
        return false;
    pid_t pid = mesh_fds_sender(socket);
    *probe_error = probe_cma(pid, link->guard);
    link->pid = *probe_error ? 0 : pid;
    mesh_control_use_rings(&link->link.control, &link->own_guard->control, &link->guard->control);
    add_copy_lanes(&link->link);
    return add_ring_lanes(link, error);
}
