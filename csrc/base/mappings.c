#include "base/mappings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/system.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* Faulting in this much is quicker than reading the list of mappings. */
enum { SMALL_RANGE = 64 * MESH_KIB };

static bool is_small_and_writable(uintptr_t start, uint64_t length)
{
    uintptr_t skipped = start % (uintptr_t)sysconf(_SC_PAGESIZE);
    return length <= SMALL_RANGE &&
           !madvise((void *)(start - skipped), skipped + length, MADV_POPULATE_WRITE);
}

bool mesh_memory_probe(void *base, uint64_t length, bool *writable, struct mesh_error *error)
{
    uintptr_t start = (uintptr_t)base, checked = start, from, to;
    *writable = true;
    if (!length || is_small_and_writable(start, length))
        return true;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return mesh_fail_call(error, MESH_REGISTRATION_FAILED, "opening /proc/self/maps", errno);
    const char *fault = "are not all mapped in this process; check the pointer and the length";
    char rights[5];
    while (checked - start < length &&
           fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s%*[^\n]", &from, &to, rights) == 3 &&
           from <= checked) {
        if (to <= checked)
            continue;
        if (rights[0] != 'r') {
            fault = "include some that the CPU cannot read; only host and CUDA memory can be "
                    "registered";
            break;
        }
        *writable &= rights[1] == 'w';
        checked = to;
    }
    fclose(maps);
    return checked - start >= length ||
           mesh_fail(error, MESH_REGISTRATION_FAILED, "the %" PRIu64 " bytes at %p %s", length,
                     base, fault);
}
