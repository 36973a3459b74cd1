/* The local transport, between processes of one user on one host. A transfer takes one of three
 * ways: a direct copy if the target's memory is mapped here, process_vm_readv or process_vm_writev
 * for large pieces, and otherwise a ring that the target serves. Device memory takes the ring
 * unless device.h can copy it. */
#pragma once

#include <sys/types.h>

#include "core/engine.h"
#include "core/link.h"
#include "core/peer.h"
#include "transports/local/device.h"
#include "transports/local/ring.h"

enum { MR_LOCAL_COPY_LANES = 3 + MR_MAX_LOOPS };

/* Each end creates one, which governs access to its own memory. Zeroed memory is an open one.
 *
 * A copier sets its slot, reads `closed`, copies one slice and clears the slot. The owner sets
 * `closed` and then reads the slots. So once it finds them clear, no copy can follow. */
struct mr_gate {
    _Alignas(MR_CACHE_LINE) _Atomic uint32_t closed;
    uint64_t nonce, nonce_address; /* where the owner has it mapped, for the other end's probe */
    struct {
        _Alignas(MR_CACHE_LINE) _Atomic uint32_t in_use;
    } slots[MR_LOCAL_COPY_LANES];
    struct mr_duplex duplex; /* the owner is its server */
};

/* What each end sends the other over their Unix socket. */
enum { MR_LOCAL_GATE, MR_LOCAL_CLIENT_BELL, MR_LOCAL_SERVER_BELL, MR_LOCAL_LIFE, MR_LOCAL_ARENA };
enum { MR_LOCAL_FDS = MR_LOCAL_ARENA + 1 };

enum {
    MR_QUEUE_RING_EXPRESS = MR_QUEUE_CUSTOM,
    MR_QUEUE_RING_BULK,
    MR_QUEUE_DEVICE_EXPRESS,
    MR_QUEUE_DEVICE_BULK,
};

/* Which way has lately been quicker for tiny transfers. Guarded by the peer's lock. */
struct mr_local_race {
    bool uses_ring;
    unsigned calls, losses;
    uint64_t turn_started_at, cross_copy_pace;
};

struct mr_local_link {
    struct mr_link link;
    int socket; /* hangs up when the other end has closed its lanes, or has exited */

    struct mr_gate *own_gate;
    int own_gate_fd, own_bells[2];

    struct mr_gate *gate;
    int bells[2], arena;
    const _Atomic uint32_t *life;
    pid_t pid; /* 0 if process_vm_readv does not work on the peer */
    struct mr_local_race race;
};

struct mr_local_binding {
    struct mr_binding binding;
    uint64_t address; /* in the peer */
    char *mapping;    /* here, or null */
    uint64_t length;
    struct mr_device_binding device;
};

static inline const struct mr_local_binding *mr_local_binding_of(const struct mr_pair *pair)
{
    return (const struct mr_local_binding *)pair->remote->binding;
}

static inline bool mr_local_is_all_mapped(const struct mr_plan *plan)
{
    for (size_t i = 0; i < plan->pair_count; i++)
        if (!mr_local_binding_of(&plan->pairs[i])->mapping)
            return false;
    return true;
}

/* Returns the link even on failure, for the caller to close. */
bool mr_local_link_new(struct mr_peer *peer, struct mr_local_link **link, struct mr_error *error);

/* Keeps duplicates of the descriptors. `pid` is the peer's as seen from here, or 0. If the probe of
 * process_vm_readv fails, the link does without it, and `*probe_error` is the errno value. */
bool mr_local_link_join(struct mr_local_link *link, int socket, const int fds[MR_LOCAL_FDS],
                        pid_t pid, int *probe_error, struct mr_error *error);

int mr_local_route(struct mr_link *link, const struct mr_plan *plan);
bool mr_local_copy_at_once(struct mr_link *link, const struct mr_plan *plan);

/* A lane that copies by itself and uses gate slot `slot`. Only one that `posts` copies during
 * submission. The caller sets its queues and its driver. */
struct mr_lane *mr_local_copy_lane(unsigned slot, bool posts);
