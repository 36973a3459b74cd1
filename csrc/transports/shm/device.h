/* Copies between two devices' memory on one host: by CUDA IPC, or directly within one process. */
#pragma once

#include "cuda/driver.h"
#include "link/link.h"

/* Part of a grant. Zeroed memory is one that offers nothing. */
struct mesh_device_grant {
    uint64_t process; /* a nonce of the owner's */
    uint64_t offset;  /* of the region in the allocation that the handle is of */
    uint64_t has_handle;
    struct cu_ipc_handle handle;
};

/* Part of a binding. Guarded by the peer's lock; constant once `gpu` is set. */
struct mesh_device_binding {
    struct mesh_device_grant grant;
    unsigned gpu;    /* the one that has tried to map it, or 0 */
    cu_pointer base; /* of the mapped allocation, or 0 */
};

void mesh_device_grant(const struct mesh_region *region, struct mesh_device_grant *grant);
void mesh_device_unbind(struct mesh_device_binding *binding);

/* The operations of `struct mesh_transport`. A mapping that fails leaves its transfers to the ring.
 */
bool mesh_device_is_ready(struct mesh_link *link, const struct mesh_plan *plan);
bool mesh_device_prepare(struct mesh_link *link, const struct mesh_plan *plan,
                         struct mesh_error *error);
const char *mesh_device_path(struct mesh_link *link, const struct mesh_plan *plan, int queue);

/* Under the peer's lock: whether every piece is between devices, and mapped. */
bool mesh_device_can_copy(const struct mesh_plan *plan);
bool mesh_device_copy(const struct mesh_slice *slice, struct mesh_error *error);
