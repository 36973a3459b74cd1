/* Asks the kernel about this process's memory mappings. Any thread may call these. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"

struct mesh_pages {
    uintptr_t start, end;
};

/* Returns the whole pages that a range touches. An empty range touches none. */
static inline struct mesh_pages mesh_pages_of(const void *base, uint64_t length)
{
    uintptr_t mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1, start = (uintptr_t)base & ~mask;
    return (struct mesh_pages){start, length ? ((uintptr_t)base + length + mask) & ~mask : start};
}

/* Goes through the mappings in the order of their addresses. */
struct mesh_mappings {
    uintptr_t start, end;
    bool is_readable, is_writable;
    const char *path; /* null for private anonymous memory; valid until the next call */

    FILE *file;
    char *line;
    size_t capacity;
};

bool mesh_mappings_open(struct mesh_mappings *mappings, struct mesh_error *error);
bool mesh_mappings_next(struct mesh_mappings *mappings);
void mesh_mappings_close(struct mesh_mappings *mappings);

/* Checks that a raw range is mapped and readable throughout, and tells whether it is writable. */
bool mesh_memory_probe(void *base, uint64_t length, bool *writable, struct mesh_error *error);
