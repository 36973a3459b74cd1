#include "transports/shm/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "link/peer.h"
#include "transports/shm/shared.h"

enum { RING_SLICE_PIECES = 256, RING_SLICES_IN_FLIGHT = 64, DEVICE_SLICE_BYTES = 32 * MESH_MIB };

struct grant {
    uint64_t address;
    int64_t arena_offset;
    struct mesh_device_grant device;
};

static void *grant_region(struct mesh_link *link, struct mesh_region *region, size_t *length)
{
    (void)link;
    struct grant grant = {(uintptr_t)region->base, region->arena_offset, {0}};
    if (region->gpu)
        mesh_device_grant(region, &grant.device);
    *length = sizeof grant;
    return mesh_alloc_copy(&grant, sizeof grant);
}

static void release_binding(struct mesh_binding *base)
{
    struct mesh_shm_binding *binding = (struct mesh_shm_binding *)base;
    if (binding->mapping)
        munmap(binding->mapping, binding->length);
    mesh_device_unbind(&binding->device);
    free(binding);
}

static struct mesh_binding *bind_region(struct mesh_link *base, const struct mesh_remote *remote,
                                        const void *bytes, size_t length, struct mesh_error *error)
{
    struct grant grant;
    if (length != sizeof grant) {
        mesh_fail(error, MESH_REGISTRATION_FAILED, "the grant of '%s' is malformed", remote->name);
        return NULL;
    }
    memcpy(&grant, bytes, sizeof grant);
    struct mesh_shm_binding binding = {
        {release_binding}, grant.address, NULL, remote->length, {.grant = grant.device}};
    if (grant.arena_offset >= 0 && remote->length) {
        binding.mapping =
            mesh_shared_map(((struct mesh_shm_link *)base)->arena, (uint64_t)grant.arena_offset,
                            remote->length, remote->access & MESH_WRITE, error);
        if (!binding.mapping) {
            error->status = MESH_REGISTRATION_FAILED;
            return NULL;
        }
    }
    return mesh_alloc_copy(&binding, sizeof binding);
}

static void close_link(struct mesh_link *base)
{
    struct mesh_shm_link *link = (struct mesh_shm_link *)base;
    if (link->own_gate)
        atomic_store(&link->own_gate->closed, 1);
    if (link->socket >= 0)
        shutdown(link->socket, SHUT_WR); /* our copy lanes are closed, so we are quiet */
    if (link->gate)
        munmap(link->gate, sizeof *link->gate);
    if (link->life)
        munmap((void *)link->life, sizeof *link->life);
    mesh_fd_close(&link->own_gate_fd);
    mesh_fd_close(&link->arena);
    for (int end = 0; end < 2; end++) {
        mesh_fd_close(&link->own_doorbells[end]);
        mesh_fd_close(&link->doorbells[end]);
    }
}

static bool is_quiesced(struct mesh_link *base)
{
    struct mesh_shm_link *link = (struct mesh_shm_link *)base;
    if (!link->own_gate)
        return true;
    if (!atomic_load(&link->own_gate->closed))
        return false;
    bool in_use = false;
    for (int slot = 0; slot < MESH_SHM_COPY_LANES; slot++)
        in_use |= atomic_load(&link->own_gate->slots[slot].in_use) != 0;
    /* A peer that was killed in mid-copy leaves its slot set. Its socket hangs up only when its
     * last thread is gone, which the life word would not tell. */
    struct pollfd hangup = {link->socket, POLLRDHUP, 0};
    return !in_use || poll(&hangup, 1, 0) == 1;
}

static void destroy_link(struct mesh_link *base)
{
    struct mesh_shm_link *link = (struct mesh_shm_link *)base;
    if (link->own_gate)
        munmap(link->own_gate, sizeof *link->own_gate);
    mesh_fd_close(&link->socket);
}

bool mesh_shm_link_new(struct mesh_peer *peer, struct mesh_shm_link **made,
                       struct mesh_error *error)
{
    static const struct mesh_transport local = {
        .route = mesh_shm_route,
        .move_at_once = mesh_shm_copy_at_once,
        .gpu_path = mesh_device_path,
        .prepare = mesh_device_prepare,
        .is_ready = mesh_device_is_ready,
        .grant = grant_region,
        .bind = bind_region,
        .close = close_link,
        .is_quiesced = is_quiesced,
        .destroy = destroy_link,
    };
    struct mesh_shm_link *link = *made = mesh_link_new(sizeof *link, &local, peer);
    link->socket = link->arena = -1;
    for (int end = 0; end < 2; end++)
        link->own_doorbells[end] = link->doorbells[end] = -1;

    link->own_gate_fd = mesh_shared_create("meshrdma-gate", sizeof *link->own_gate, error);
    if (link->own_gate_fd < 0 ||
        !(link->own_gate = mesh_shared_map(link->own_gate_fd, 0, sizeof *link->gate, true, error)))
        return false;
    link->own_gate->nonce_address = (uintptr_t)&link->own_gate->nonce;
    if (getentropy(&link->own_gate->nonce, sizeof link->own_gate->nonce))
        return mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "getentropy", errno);
    return (link->own_doorbells[0] = mesh_doorbell_open(error)) >= 0 &&
           (link->own_doorbells[1] = mesh_doorbell_open(error)) >= 0;
}

/* Proves that both calls work, and that `pid` is the process that owns the gate. */
static int probe_cross_copy(pid_t pid, struct mesh_gate *gate)
{
    uint64_t seen;
    struct iovec here = {&seen, sizeof seen};
    struct iovec there = {(void *)(uintptr_t)gate->nonce_address, sizeof seen};
    if (!pid)
        return ESRCH;
    if (process_vm_readv(pid, &here, 1, &there, 1, 0) < 0)
        return errno;
    if (seen != gate->nonce)
        return ESRCH;
    return process_vm_writev(pid, &here, 1, &there, 1, 0) < 0 ? errno : 0;
}

static bool keep(int *kept, int fd, struct mesh_error *error)
{
    *kept = mesh_fd_own(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    return *kept >= 0 || mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "dup", errno);
}

static void add_copy_lanes(struct mesh_link *link)
{
    struct mesh_lane *express = mesh_shm_copy_lane(0, true);
    express->queues = 1u << MESH_QUEUE_EXPRESS;
    express->by_caller = true;
    mesh_link_add_lane(link, express);

    /* A large copy is shared between the thread that waits for it and every progress thread. */
    for (unsigned i = 0; i <= link->peer->engine->loop_count; i++) {
        struct mesh_lane *bulk = mesh_shm_copy_lane(1 + i, false);
        bulk->queues = 1u << MESH_QUEUE_BULK;
        bulk->by_caller = bulk->caller_only = i == 0;
        bulk->lingers = true;
        bulk->thread = i;
        mesh_link_add_lane(link, bulk);
    }

    struct mesh_lane *device = mesh_shm_copy_lane(MESH_SHM_COPY_LANES - 1, false);
    device->queues = 1u << MESH_QUEUE_DEVICE_EXPRESS | 1u << MESH_QUEUE_DEVICE_BULK;
    device->by_caller = true;
    device->window = device->slice_bytes = DEVICE_SLICE_BYTES;
    mesh_link_add_lane(link, device);
}

static bool add_ring_lanes(struct mesh_shm_link *link)
{
    struct mesh_lane *client = mesh_stream_client(
        mesh_ring_pipe(&link->gate->duplex, MESH_RING_CLIENT, link->doorbells), RING_SLICE_PIECES);
    if (!client)
        return false;
    client->queues = 1u << MESH_QUEUE_RING_EXPRESS | 1u << MESH_QUEUE_RING_BULK;
    client->by_caller = true;
    client->depth = RING_SLICES_IN_FLIGHT;
    client->slice_bytes = MESH_RING_BYTES;
    client->window = 4 * MESH_RING_BYTES;
    mesh_link_add_lane(&link->link, client);

    struct mesh_lane *server = mesh_stream_server(
        mesh_ring_pipe(&link->own_gate->duplex, MESH_RING_SERVER, link->own_doorbells));
    if (server)
        mesh_link_add_lane(&link->link, server);
    return server;
}

bool mesh_shm_link_join(struct mesh_shm_link *link, int socket, const int fds[MESH_SHM_FDS],
                        pid_t pid, int *probe_error, struct mesh_error *error)
{
    mesh_fd_close(&link->own_gate_fd); /* the peer has it by now */
    if (!keep(&link->socket, socket, error) || !keep(&link->arena, fds[MESH_SHM_ARENA], error) ||
        !keep(&link->doorbells[MESH_RING_CLIENT], fds[MESH_SHM_CLIENT_DOORBELL], error) ||
        !keep(&link->doorbells[MESH_RING_SERVER], fds[MESH_SHM_SERVER_DOORBELL], error) ||
        !(link->gate = mesh_shared_map(fds[MESH_SHM_GATE], 0, sizeof *link->gate, true, error)) ||
        !(link->life = mesh_shared_map(fds[MESH_SHM_LIFE], 0, sizeof *link->life, false, error)))
        return false;
    *probe_error = probe_cross_copy(pid, link->gate);
    link->pid = *probe_error ? 0 : pid;
    add_copy_lanes(&link->link);
    return add_ring_lanes(link) ||
           mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "no memory for a lane's buffers");
}
