/* The state of a shm link and its rkeys, which the other files in this folder share. */
#pragma once

#include <sys/types.h>

#include "cuda/driver.h"
#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"
#include "transports/shm/ring.h"

/* The copy lanes are the express one, the caller's bulk one, the GPU one, and one for each thread.
 */
enum { MESH_SHM_COPY_LANES = 3 + MESH_MAX_PROGRESS_THREADS };

/* An access guard lets an agent end the peer's direct access to its memory. Each end creates one in
 * shared memory. Zeroed memory is an open guard.
 *
 * A copying thread sets its slot, reads `closed`, copies one slice and clears the slot. The owner
 * sets `closed` and then reads the slots. So once the owner finds them clear, no copy can
 * follow. */
struct mesh_shm_guard {
    _Alignas(MESH_CACHE_LINE) _Atomic uint32_t closed;
    /* How many regions the peer has mapped by CUDA IPC. It counts one before it reads `closed`. */
    _Atomic uint32_t mappings;
    /* A random number and its address in the owner, with which the other end tests CMA. */
    uint64_t nonce, nonce_address;
    struct {
        _Alignas(MESH_CACHE_LINE) _Atomic uint32_t in_use;
    } slots[MESH_SHM_COPY_LANES];
    struct mesh_duplex duplex;        /* the rings on which the owner serves requests */
    struct mesh_control_ring control; /* the control frames that the owner receives */
};

enum {
    MESH_QUEUE_RING_EXPRESS = MESH_QUEUE_CUSTOM,
    MESH_QUEUE_RING_BULK,
    MESH_QUEUE_DEVICE_EXPRESS,
    MESH_QUEUE_DEVICE_BULK,
};

/* Tracks whether the ring or CMA has lately been quicker for tiny transfers. The peer's lock guards
 * it. */
struct mesh_shm_trial {
    bool uses_ring;
    unsigned calls, losses;
    uint64_t turn_started_at, cma_pace;
};

struct mesh_shm_link {
    struct mesh_link link;

    /* Our guard, by which the peer accesses our memory, and the doorbell of its rings. The doorbell
     * hangs up when the peer has closed its lanes and its CUDA IPC mappings, or has exited. */
    struct mesh_shm_guard *own_guard;
    int server_doorbell;
    int own_guard_fd, peers_doorbell; /* These are open only until they have been sent. */

    /* The peer's guard, the doorbell of its rings, its arena and its liveness futex. */
    struct mesh_shm_guard *guard;
    int client_doorbell, arena;
    atomic_uint doorbell_users; /* one until the link closes, and one for each set of mappings */
    const _Atomic uint32_t *liveness;
    pid_t pid; /* the peer's pid, or 0 if CMA does not work on the peer */
    struct mesh_shm_trial trial;
};

/* The part of a packed rkey that is for GPU memory. It is all zeros for host memory. */
struct mesh_shm_gpu_packed_rkey {
    uint64_t process;         /* identifies the owner's process */
    uint64_t offset;          /* the region's offset in the allocation that `handle` names */
    uint32_t has_handle, gpu; /* `gpu` is as the owner's process numbers them. */
    struct cu_ipc_handle handle;
};

/* The part of an rkey that is for GPU memory. The peer's lock guards it, and `mappings` is constant
 * once it is set. */
struct mesh_shm_gpu_rkey {
    struct mesh_shm_gpu_packed_rkey packed;
    struct mesh_shm_mappings *mappings; /* null until a GPU of ours needs the region */
};

struct mesh_shm_rkey {
    struct mesh_rkey rkey;
    uint64_t address; /* in the peer's address space */
    char *mapping;    /* in our address space, or null */
    uint64_t length;
    bool has_gaps; /* The region is a view whose elements are not contiguous. */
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
