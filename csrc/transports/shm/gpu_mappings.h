/* The CUDA IPC mappings of one of a peer's regions, with one for each GPU of ours that uses it.
 *
 * The owner must not free memory that is mapped. So its access guard counts the sets of mappings,
 * and RELEASED is sent only after they have been closed. Closing can wait for kernels, so a thread
 * of its own does it, which exists only while there is any to close. */
#pragma once

#include "transports/shm/link.h"

/* The peer's lock guards this. A GPU's entry is constant once its bit in `tried` is set. */
struct mesh_shm_mappings {
    struct mesh_shm_link *link; /* a reference */
    uint32_t tried;
    cu_pointer bases[MESH_MAX_GPUS]; /* 0 where the GPU cannot reach the memory */
    unsigned refs;                   /* one for the rkey, and one for each thread that is opening */
    struct mesh_fence_hold hold;
    struct mesh_list node; /* in the queue of those to close */
};

/* All three need the peer's lock. */

/* The link must not have been closed. */
struct mesh_shm_mappings *mesh_shm_mappings_new(struct mesh_shm_link *link);
/* Tries to map the allocation for a GPU. It lets go of the peer's lock meanwhile. */
void mesh_shm_mappings_open(struct mesh_shm_mappings *mappings, unsigned gpu,
                            struct cu_ipc_handle handle);
/* Ends the rkey's use, and starts to close the mappings. */
void mesh_shm_mappings_drop(struct mesh_shm_mappings *mappings);

/* The link calls this once, as it closes. It hangs up our doorbell as soon as every mapping is
 * closed, which tells the peer that we have nothing of its memory any more. */
void mesh_shm_hang_up(struct mesh_shm_link *link);
