/* The local transport, between processes of one user on one host. A transfer takes one of three
 * ways: a direct copy if the target's memory is mapped here, process_vm_readv or process_vm_writev
 * for large pieces, and otherwise a ring that the target serves. Device memory takes the ring
 * unless device.h can copy it. */
#pragma once

#include <sys/types.h>

#include "engine/engine.h"
#include "link/link.h"
#include "link/peer.h"
#include "transports/shm/device.h"
#include "transports/shm/ring.h"

enum { MESH_SHM_COPY_LANES = 3 + MESH_MAX_LOOPS };

/* Each end creates one, which governs access to its own memory. Zeroed memory is an open one.
 *
 * A copier sets its slot, reads `closed`, copies one slice and clears the slot. The owner sets
 * `closed` and then reads the slots. So once it finds them clear, no copy can follow. */
struct mesh_gate {
    _Alignas(MESH_CACHE_LINE) _Atomic uint32_t closed;
    uint64_t nonce, nonce_address; /* where the owner has it mapped, for the other end's probe */
    struct {
        _Alignas(MESH_CACHE_LINE) _Atomic uint32_t in_use;
    } slots[MESH_SHM_COPY_LANES];
    struct mesh_duplex duplex; /* the owner is its server */
};

/* What each end sends the other over their Unix socket. */
enum {
    MESH_SHM_GATE,
    MESH_SHM_CLIENT_DOORBELL,
    MESH_SHM_SERVER_DOORBELL,
    MESH_SHM_LIFE,
    MESH_SHM_ARENA
};
enum { MESH_SHM_FDS = MESH_SHM_ARENA + 1 };

enum {
    MESH_QUEUE_RING_EXPRESS = MESH_QUEUE_CUSTOM,
    MESH_QUEUE_RING_BULK,
    MESH_QUEUE_DEVICE_EXPRESS,
    MESH_QUEUE_DEVICE_BULK,
};

/* Which way has lately been quicker for tiny transfers. Guarded by the peer's lock. */
struct mesh_shm_race {
    bool uses_ring;
    unsigned calls, losses;
    uint64_t turn_started_at, cross_copy_pace;
};

struct mesh_shm_link {
    struct mesh_link link;
    int socket; /* hangs up when the other end has closed its lanes, or has exited */

    struct mesh_gate *own_gate;
    int own_gate_fd, own_doorbells[2];

    struct mesh_gate *gate;
    int doorbells[2], arena;
    const _Atomic uint32_t *life;
    pid_t pid; /* 0 if process_vm_readv does not work on the peer */
    struct mesh_shm_race race;
};

struct mesh_shm_binding {
    struct mesh_binding binding;
    uint64_t address; /* in the peer */
    char *mapping;    /* here, or null */
    uint64_t length;
    struct mesh_device_binding device;
};

static inline const struct mesh_shm_binding *mesh_shm_binding_of(const struct mesh_pair *pair)
{
    return (const struct mesh_shm_binding *)pair->remote->binding;
}

static inline bool mesh_shm_is_all_mapped(const struct mesh_plan *plan)
{
    for (size_t i = 0; i < plan->pair_count; i++)
        if (!mesh_shm_binding_of(&plan->pairs[i])->mapping)
            return false;
    return true;
}

/* Returns the link even on failure, for the caller to close. */
bool mesh_shm_link_new(struct mesh_peer *peer, struct mesh_shm_link **link,
                       struct mesh_error *error);

/* Keeps duplicates of the descriptors. `pid` is the peer's as seen from here, or 0. If the probe of
 * process_vm_readv fails, the link does without it, and `*probe_error` is the errno value. */
bool mesh_shm_link_join(struct mesh_shm_link *link, int socket, const int fds[MESH_SHM_FDS],
                        pid_t pid, int *probe_error, struct mesh_error *error);

int mesh_shm_route(struct mesh_link *link, const struct mesh_plan *plan);
bool mesh_shm_copy_at_once(struct mesh_link *link, const struct mesh_plan *plan);

/* A lane that copies by itself and uses gate slot `slot`. Only one that `posts` copies during
 * submission. The caller sets its queues and its driver. */
struct mesh_lane *mesh_shm_copy_lane(unsigned slot, bool posts);
