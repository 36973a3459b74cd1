/* Identifies the physical memory behind device addresses that a program can remap with cuMemMap, as
 * vLLM's sleep mode does. A NIC keeps the memory that it was given, and would go on using it. Any
 * thread may call this, without a CUDA context. */
#pragma once

#include "base/system.h"

/* Returns 0 for device memory that cannot be remapped. Otherwise it returns a number that changes
 * when the range's first or last byte is unmapped, or is mapped to other memory. */
uint64_t mesh_gpu_backing(const char *base, uint64_t length);
