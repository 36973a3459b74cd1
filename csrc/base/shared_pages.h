/* Tells private memory from mappings of files and of shared memory.
 *
 * Whoever has the file can take such a mapping's pages away, by truncating it or punching a hole.
 * mlock does not prevent that, and the kernel gives no notice. hugetlbfs counts too, since mlock
 * has no effect there. The arena and the mappings of devices count as private. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Sets `is_shared` if any of the range is such a mapping. The range must have stayed mapped since
 * the time `since`, so that any later listing of the mappings will do. Any thread may call this. */
bool mesh_pages_find_shared(const void *base, uint64_t length, uint64_t since, bool *is_shared,
                            struct mesh_error *error);
