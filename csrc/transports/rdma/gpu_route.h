/* Routes a plan that has GPU memory at either end, and registers its local memory with only the
 * NICs that will carry it. A handle never changes once it is made, so neither does the choice for a
 * prepared plan. */
#pragma once

#include "transports/rdma/link.h"

/* This may take long, and must not have the peer's lock. The others need it. */
bool mesh_rdma_gpu_prepare(struct mesh_rdma_link *link, const struct mesh_plan *plan,
                           struct mesh_error *error);
bool mesh_rdma_gpu_is_prepared(struct mesh_rdma_link *link, const struct mesh_plan *plan);

/* Returns the rails that carry a prepared plan. With none, it is staged. */
uint32_t mesh_rdma_gpu_rails(struct mesh_rdma_link *link, const struct mesh_plan *plan);
/* Says in the link's note why a plan has no rails, unless staging is the faster way. */
void mesh_rdma_gpu_note_staging(struct mesh_rdma_link *link, const struct mesh_plan *plan);
