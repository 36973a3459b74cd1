/* Anonymous files that two processes map. They have no name to clean up or to guess. */
#pragma once

#include "base/system.h"

/* Creates a file that can never shrink, so a mapping of it cannot fault. Returns -1 on failure. */
int mesh_shared_create(const char *label, uint64_t length, struct mesh_error *error);

/* Maps a range, after checking that it exists. A forked child does not inherit the mapping. */
void *mesh_shared_map(int fd, uint64_t offset, uint64_t length, bool writable,
                      struct mesh_error *error);
