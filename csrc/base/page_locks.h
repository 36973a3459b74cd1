/* Keeps the kernel from discarding pages that a NIC has pinned.
 *
 * A NIC goes on using a pinned page after madvise has taken it from the process. The kernel refuses
 * such advice for pages under mlock, but it does not count locks, so this file counts them for the
 * whole process. Any thread may call these. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Locks every page that the range touches, without faulting any in. A failure locks nothing. */
bool mesh_pages_lock(const void *base, uint64_t length, struct mesh_error *error);
/* Undoes one successful mesh_pages_lock of the same range. Locks that the program had taken before
 * it stay in force. */
void mesh_pages_unlock(const void *base, uint64_t length);

/* Nothing refuses munmap, mremap or MAP_FIXED, but the pages that they leave behind are not locked.
 * This tells whether a range that is not empty is still locked: its first and last page now, and
 * the others as of the last audit. */
bool mesh_pages_are_locked(const void *base, uint64_t length);
/* Finds all pages that have lost their lock. It does nothing if no descriptor can be opened. */
void mesh_pages_audit(void);
