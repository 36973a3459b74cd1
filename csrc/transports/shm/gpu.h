/* Copies between GPU memory at both ends on one host: by CUDA IPC, or directly within one
 * process. */
#pragma once

#include "transports/shm/link.h"

void mesh_shm_gpu_pack_rkey(const struct mesh_region *region,
                            struct mesh_shm_gpu_packed_rkey *packed);

/* These three are operations of `struct mesh_transport`. If a region cannot be mapped, its
 * transfers take the ring. */
bool mesh_shm_gpu_is_ready(struct mesh_link *link, const struct mesh_plan *plan);
bool mesh_shm_gpu_prepare(struct mesh_link *link, const struct mesh_plan *plan,
                          struct mesh_error *error);
const char *mesh_shm_gpu_path(struct mesh_link *link, const struct mesh_plan *plan, int queue);

/* Whether every piece is between two GPUs and is mapped. Needs the peer's lock. */
bool mesh_shm_gpu_can_copy(const struct mesh_plan *plan);
bool mesh_shm_gpu_copy(const struct mesh_slice *slice, struct mesh_error *error);
