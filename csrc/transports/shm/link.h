/* The state of a shm link and its rkeys, which the other files in this folder share. */
#pragma once

#include <sys/types.h>

#include "cuda/driver.h"
#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"
#include "transports/shm/ring.h"

enum { MESH_SHM_COPY_LANES = 3 + MESH_MAX_PROGRESS_THREADS };

/* Each end creates one, which governs access to its own memory. Zeroed memory is an open one.
 *
 * A copier sets its slot, reads `closed`, copies one slice and clears the slot. The owner sets
 * `closed` and then reads the slots. So once it finds them clear, no copy can follow. */
struct mesh_shm_guard {
    _Alignas(MESH_CACHE_LINE) _Atomic uint32_t closed;
    uint64_t nonce, nonce_address; /* where the owner has it mapped, for the other end's probe */
    struct {
        _Alignas(MESH_CACHE_LINE) _Atomic uint32_t in_use;
    } slots[MESH_SHM_COPY_LANES];
    struct mesh_duplex duplex; /* the owner is its server */
};

enum {
    MESH_QUEUE_RING_EXPRESS = MESH_QUEUE_CUSTOM,
    MESH_QUEUE_RING_BULK,
    MESH_QUEUE_DEVICE_EXPRESS,
    MESH_QUEUE_DEVICE_BULK,
};

/* Which way has lately been quicker for tiny transfers. Guarded by the peer's lock. */
struct mesh_shm_trial {
    bool uses_ring;
    unsigned calls, losses;
    uint64_t turn_started_at, cma_pace;
};

struct mesh_shm_link {
    struct mesh_link link;
    int socket; /* hangs up when the other end has closed its lanes, or has exited */

    struct mesh_shm_guard *own_guard;
    int own_guard_fd, own_doorbells[2];

    struct mesh_shm_guard *guard;
    int doorbells[2], arena;
    const _Atomic uint32_t *liveness;
    pid_t pid; /* 0 if process_vm_readv does not work on the peer */
    struct mesh_shm_trial trial;
};

/* Part of a grant. Zeroed memory is one that offers nothing. */
struct mesh_shm_gpu_packed_rkey {
    uint64_t process; /* a nonce of the owner's */
    uint64_t offset;  /* of the region in the allocation that the handle is of */
    uint64_t has_handle;
    struct cu_ipc_handle handle;
};

/* Part of a binding. Guarded by the peer's lock; constant once `gpu` is set. */
struct mesh_shm_gpu_rkey {
    struct mesh_shm_gpu_packed_rkey packed;
    unsigned gpu;    /* the one that has tried to map it, or 0 */
    cu_pointer base; /* of the mapped allocation, or 0 */
};

struct mesh_shm_rkey {
    struct mesh_rkey rkey;
    uint64_t address; /* in the peer */
    char *mapping;    /* here, or null */
    uint64_t length;
    struct mesh_shm_gpu_rkey device;
};

static inline const struct mesh_shm_rkey *mesh_shm_rkey_of(const struct mesh_pair *pair)
{
    return (const struct mesh_shm_rkey *)pair->remote->rkey;
}

static inline bool mesh_shm_is_all_mapped(const struct mesh_plan *plan)
{
    for (size_t i = 0; i < plan->pair_count; i++)
        if (!mesh_shm_rkey_of(&plan->pairs[i])->mapping)
            return false;
    return true;
}
