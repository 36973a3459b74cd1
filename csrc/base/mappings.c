#include "base/mappings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/system.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* Faulting in this much is quicker than reading the list of mappings. */
enum { SMALL_RANGE = 64 * MESH_KIB };

bool mesh_mappings_open(struct mesh_mappings *mappings, struct mesh_error *error)
{
    *mappings = (struct mesh_mappings){.file = fopen("/proc/self/maps", "re")};
    return mappings->file ||
           mesh_fail_call(error, MESH_REGISTRATION_FAILED, "opening /proc/self/maps", errno);
}

bool mesh_mappings_next(struct mesh_mappings *mappings)
{
    ssize_t length = getline(&mappings->line, &mappings->capacity, mappings->file);
    if (length <= 0)
        return false;
    mappings->line[length - 1] = '\0';
    char rights[5];
    unsigned major, minor;
    int path_at;
    if (sscanf(mappings->line, "%" SCNxPTR "-%" SCNxPTR " %4s %*s %x:%x %*s %n", &mappings->start,
               &mappings->end, rights, &major, &minor, &path_at) != 5)
        return false;
    mappings->is_readable = rights[0] == 'r';
    mappings->is_writable = rights[1] == 'w';
    /* The inode would not tell, since that of a System V segment is its id, which may be 0. */
    mappings->path = major || minor ? mappings->line + path_at : NULL;
    return true;
}

void mesh_mappings_close(struct mesh_mappings *mappings)
{
    fclose(mappings->file);
    free(mappings->line);
}

static bool is_small_and_writable(void *base, uint64_t length)
{
    struct mesh_pages pages = mesh_pages_of(base, length);
    return length <= SMALL_RANGE &&
           !madvise((void *)pages.start, pages.end - pages.start, MADV_POPULATE_WRITE);
}

bool mesh_memory_probe(void *base, uint64_t length, bool *writable, struct mesh_error *error)
{
    uintptr_t start = (uintptr_t)base, checked = start;
    struct mesh_mappings mapping;
    *writable = true;
    if (!length || is_small_and_writable(base, length))
        return true;
    if (!mesh_mappings_open(&mapping, error))
        return false;
    const char *fault = "are not all mapped in this process; check the pointer and the length";
    while (checked - start < length && mesh_mappings_next(&mapping) && mapping.start <= checked) {
        if (mapping.end <= checked)
            continue;
        if (!mapping.is_readable) {
            fault = "include some that the CPU cannot read; only host and CUDA memory can be "
                    "registered";
            break;
        }
        *writable &= mapping.is_writable;
        checked = mapping.end;
    }
    mesh_mappings_close(&mapping);
    return checked - start >= length ||
           mesh_fail(error, MESH_REGISTRATION_FAILED, "the %" PRIu64 " bytes at %p %s", length,
                     base, fault);
}
