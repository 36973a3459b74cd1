/* Transfers that wait for the work on a CUDA stream. One thread of the process polls for them all,
 * and exists only while there are any. */
#pragma once

#include "cuda/event.h"
#include "link/transfer.h"

/* For a transfer on its peer's `deferred` list. Takes over the marks. Hold no lock. */
void mesh_cuda_wait_add(struct mesh_transfer *transfer, struct mesh_cuda_event *cuda_events);
