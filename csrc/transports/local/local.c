#include "transports/local/local.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "core/peer.h"
#include "transports/local/shared.h"

enum { RING_SLICE_PIECES = 256, RING_SLICES_IN_FLIGHT = 64, DEVICE_SLICE_BYTES = 32 * MR_MIB };

struct grant {
    uint64_t address;
    int64_t arena_offset;
    struct mr_device_grant device;
};

static void *grant_region(struct mr_link *link, struct mr_region *region, size_t *length)
{
    (void)link;
    struct grant grant = {(uintptr_t)region->base, region->arena_offset, {0}};
    if (region->gpu)
        mr_device_grant(region, &grant.device);
    *length = sizeof grant;
    return mr_alloc_copy(&grant, sizeof grant);
}

static void release_binding(struct mr_binding *base)
{
    struct mr_local_binding *binding = (struct mr_local_binding *)base;
    if (binding->mapping)
        munmap(binding->mapping, binding->length);
    mr_device_unbind(&binding->device);
    free(binding);
}

static struct mr_binding *bind_region(struct mr_link *base, const struct mr_remote *remote,
                                      const void *bytes, size_t length, struct mr_error *error)
{
    struct grant grant;
    if (length != sizeof grant) {
        mr_fail(error, MR_REGISTRATION_FAILED, "the grant of '%s' is malformed", remote->name);
        return NULL;
    }
    memcpy(&grant, bytes, sizeof grant);
    struct mr_local_binding binding = {
        {release_binding}, grant.address, NULL, remote->length, {.grant = grant.device}};
    if (grant.arena_offset >= 0 && remote->length) {
        binding.mapping =
            mr_shared_map(((struct mr_local_link *)base)->arena, (uint64_t)grant.arena_offset,
                          remote->length, remote->access & MR_WRITE, error);
        if (!binding.mapping) {
            error->status = MR_REGISTRATION_FAILED;
            return NULL;
        }
    }
    return mr_alloc_copy(&binding, sizeof binding);
}

static void close_link(struct mr_link *base)
{
    struct mr_local_link *link = (struct mr_local_link *)base;
    if (link->own_gate)
        atomic_store(&link->own_gate->closed, 1);
    if (link->socket >= 0)
        shutdown(link->socket, SHUT_WR); /* our copy lanes are closed, so we are quiet */
    if (link->gate)
        munmap(link->gate, sizeof *link->gate);
    if (link->life)
        munmap((void *)link->life, sizeof *link->life);
    mr_fd_close(&link->own_gate_fd);
    mr_fd_close(&link->arena);
    for (int end = 0; end < 2; end++) {
        mr_fd_close(&link->own_bells[end]);
        mr_fd_close(&link->bells[end]);
    }
}

static bool is_quiet(struct mr_link *base)
{
    struct mr_local_link *link = (struct mr_local_link *)base;
    if (!link->own_gate)
        return true;
    if (!atomic_load(&link->own_gate->closed))
        return false;
    bool in_use = false;
    for (int slot = 0; slot < MR_LOCAL_COPY_LANES; slot++)
        in_use |= atomic_load(&link->own_gate->slots[slot].in_use) != 0;
    /* A peer that was killed in mid-copy leaves its slot set. Its socket hangs up only when its
     * last thread is gone, which the life word would not tell. */
    struct pollfd hangup = {link->socket, POLLRDHUP, 0};
    return !in_use || poll(&hangup, 1, 0) == 1;
}

static void destroy_link(struct mr_link *base)
{
    struct mr_local_link *link = (struct mr_local_link *)base;
    if (link->own_gate)
        munmap(link->own_gate, sizeof *link->own_gate);
    mr_fd_close(&link->socket);
}

bool mr_local_link_new(struct mr_peer *peer, struct mr_local_link **made, struct mr_error *error)
{
    static const struct mr_transport local = {
        .route = mr_local_route,
        .move_at_once = mr_local_copy_at_once,
        .gpu_path = mr_device_path,
        .prepare = mr_device_prepare,
        .is_ready = mr_device_is_ready,
        .grant = grant_region,
        .bind = bind_region,
        .close = close_link,
        .is_quiet = is_quiet,
        .destroy = destroy_link,
    };
    struct mr_local_link *link = *made = mr_link_new(sizeof *link, &local, peer);
    link->socket = link->arena = -1;
    for (int end = 0; end < 2; end++)
        link->own_bells[end] = link->bells[end] = -1;

    link->own_gate_fd = mr_shared_create("meshrdma-gate", sizeof *link->own_gate, error);
    if (link->own_gate_fd < 0 ||
        !(link->own_gate = mr_shared_map(link->own_gate_fd, 0, sizeof *link->gate, true, error)))
        return false;
    link->own_gate->nonce_address = (uintptr_t)&link->own_gate->nonce;
    if (getentropy(&link->own_gate->nonce, sizeof link->own_gate->nonce))
        return mr_fail_call(error, MR_TRANSPORT_UNAVAILABLE, "getentropy", errno);
    return (link->own_bells[0] = mr_bell_open(error)) >= 0 &&
           (link->own_bells[1] = mr_bell_open(error)) >= 0;
}

/* Proves that both calls work, and that `pid` is the process that owns the gate. */
static int probe_cross_copy(pid_t pid, struct mr_gate *gate)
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

static bool keep(int *kept, int fd, struct mr_error *error)
{
    *kept = mr_fd_own(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    return *kept >= 0 || mr_fail_call(error, MR_TRANSPORT_UNAVAILABLE, "dup", errno);
}

static void add_copy_lanes(struct mr_link *link)
{
    struct mr_lane *express = mr_local_copy_lane(0, true);
    express->queues = 1u << MR_QUEUE_EXPRESS;
    express->by_caller = true;
    mr_link_add_lane(link, express);

    /* A large copy is shared between the thread that waits for it and every progress thread. */
    for (unsigned i = 0; i <= link->peer->engine->loop_count; i++) {
        struct mr_lane *bulk = mr_local_copy_lane(1 + i, false);
        bulk->queues = 1u << MR_QUEUE_BULK;
        bulk->by_caller = bulk->caller_only = i == 0;
        bulk->lingers = true;
        bulk->thread = i;
        mr_link_add_lane(link, bulk);
    }

    struct mr_lane *device = mr_local_copy_lane(MR_LOCAL_COPY_LANES - 1, false);
    device->queues = 1u << MR_QUEUE_DEVICE_EXPRESS | 1u << MR_QUEUE_DEVICE_BULK;
    device->by_caller = true;
    device->window = device->slice_bytes = DEVICE_SLICE_BYTES;
    mr_link_add_lane(link, device);
}

static bool add_ring_lanes(struct mr_local_link *link)
{
    struct mr_lane *client = mr_stream_client(
        mr_ring_pipe(&link->gate->duplex, MR_RING_CLIENT, link->bells), RING_SLICE_PIECES);
    if (!client)
        return false;
    client->queues = 1u << MR_QUEUE_RING_EXPRESS | 1u << MR_QUEUE_RING_BULK;
    client->by_caller = true;
    client->depth = RING_SLICES_IN_FLIGHT;
    client->slice_bytes = MR_RING_BYTES;
    client->window = 4 * MR_RING_BYTES;
    mr_link_add_lane(&link->link, client);

    struct mr_lane *server =
        mr_stream_server(mr_ring_pipe(&link->own_gate->duplex, MR_RING_SERVER, link->own_bells));
    if (server)
        mr_link_add_lane(&link->link, server);
    return server;
}

bool mr_local_link_join(struct mr_local_link *link, int socket, const int fds[MR_LOCAL_FDS],
                        pid_t pid, int *probe_error, struct mr_error *error)
{
    mr_fd_close(&link->own_gate_fd); /* the peer has it by now */
    if (!keep(&link->socket, socket, error) || !keep(&link->arena, fds[MR_LOCAL_ARENA], error) ||
        !keep(&link->bells[MR_RING_CLIENT], fds[MR_LOCAL_CLIENT_BELL], error) ||
        !keep(&link->bells[MR_RING_SERVER], fds[MR_LOCAL_SERVER_BELL], error) ||
        !(link->gate = mr_shared_map(fds[MR_LOCAL_GATE], 0, sizeof *link->gate, true, error)) ||
        !(link->life = mr_shared_map(fds[MR_LOCAL_LIFE], 0, sizeof *link->life, false, error)))
        return false;
    *probe_error = probe_cross_copy(pid, link->gate);
    link->pid = *probe_error ? 0 : pid;
    add_copy_lanes(&link->link);
    return add_ring_lanes(link) ||
           mr_fail(error, MR_TRANSPORT_UNAVAILABLE, "no memory for a lane's buffers");
}
