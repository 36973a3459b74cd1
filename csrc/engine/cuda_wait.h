/* Holds transfers back until the work on a CUDA stream has completed. One thread of the process
 * polls for all of them, and exists only while there are any. */
#pragma once

#include "cuda/event.h"
#include "link/transfer.h"

/* The transfer must be on its peer's `cuda_waiting` list. This takes over `cuda_events`. The caller
 * must hold no lock. */
void mesh_cuda_wait_add(struct mesh_transfer *transfer, struct mesh_cuda_event *cuda_events);
