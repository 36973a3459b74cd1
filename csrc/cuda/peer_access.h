/* Decides how the driver must be asked to copy between two GPUs of this process. */
#pragma once

#include "cuda/driver.h"

/* Returns the GPU's primary context, or null on failure. */
cu_context mesh_gpu_context(unsigned gpu, struct mesh_error *error);

/* Lets each of the two GPUs reach the other's memory, if they can. Otherwise the driver copies
 * through the host. Only the first call for a pair does any work. Any thread may call this. */
void mesh_gpu_enable_peer_access(unsigned gpu, unsigned other);

/* The answer for one allocation, which saves asking for each piece. Zeroed memory holds none. */
struct mesh_gpu_allocation {
    cu_pointer base;
    size_t length;
    bool is_ordinary;
};

/* Whether another GPU may name the address in a plain copy. Peer access does not extend to memory
 * from cuMemCreate or from a pool, which needs cuMemcpyPeerAsync. A context must be current. */
bool mesh_gpu_is_ordinary(cu_pointer address, struct mesh_gpu_allocation *last);
