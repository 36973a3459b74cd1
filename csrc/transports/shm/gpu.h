/* Copies between two devices' memory on one host: by CUDA IPC, or directly within one process. */
#pragma once

#include "transports/shm/link.h"

void mesh_shm_gpu_pack_rkey(const struct mesh_region *region,
                            struct mesh_shm_gpu_packed_rkey *packed);
void mesh_shm_gpu_unmap(struct mesh_shm_gpu_rkey *rkey);

/* The operations of `struct mesh_transport`. A mapping that fails leaves its transfers to the ring.
 */
bool mesh_shm_gpu_is_ready(struct mesh_link *link, const struct mesh_plan *plan);
bool mesh_shm_gpu_prepare(struct mesh_link *link, const struct mesh_plan *plan,
                          struct mesh_error *error);
const char *mesh_shm_gpu_path(struct mesh_link *link, const struct mesh_plan *plan, int queue);

/* Under the peer's lock: whether every piece is between devices, and mapped. */
bool mesh_shm_gpu_can_copy(const struct mesh_plan *plan);
bool mesh_shm_gpu_copy(const struct mesh_slice *slice, struct mesh_error *error);
