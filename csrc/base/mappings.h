/* Asks the kernel about this process's memory mappings. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Checks that a raw range is mapped and readable throughout, and tells whether it is writable. */
bool mesh_memory_probe(void *base, uint64_t length, bool *writable, struct mesh_error *error);
