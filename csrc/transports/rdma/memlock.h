/* Shares RLIMIT_MEMLOCK between regions and the buffers that stage what cannot be pinned.
 *
 * If regions took all of the limit, no queue pair or pipe could be made afterwards. The kernel
 * charges each MR for all its pages, even if another MR has them too. Any thread may call these. */
#pragma once

#include "base/system.h"

/* Returns what an MR of this range is charged. */
uint64_t mesh_rdma_memlock_cost(const void *base, uint64_t length);

/* Charges a region's MRs. Returns false, and charges nothing, if that would use up the reserve. */
bool mesh_rdma_memlock_take(uint64_t cost);
/* Charges a pipe's buffers, which may use the reserve. */
void mesh_rdma_memlock_take_reserve(uint64_t cost);
void mesh_rdma_memlock_give_back(uint64_t cost);

/* Returns how much of the limit, with its reserve, is not charged. */
uint64_t mesh_rdma_memlock_left(void);
