#include "base/shared_pages.h"

#include <string.h>
#include <sys/stat.h>

#include "base/mappings.h"
#include "base/system.h"

/* Locking a tensor's pages splits a mapping, so a listing for each of many tensors would take
 * quadratic time. */
static struct listing {
    pthread_mutex_t lock;
    uint64_t begun_at;
    uintptr_t end; /* It knows nothing from this address on. */
    struct mesh_pages *shared;
    size_t count, capacity;
} listing = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Another thread may have held the lock at the fork. */
static void forget_listing(void)
{
    listing = (struct listing){.lock = PTHREAD_MUTEX_INITIALIZER};
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_listing);
}

static bool is_private(const char *path)
{
    struct stat status;
    return !path || !strcmp(path, "/memfd:meshrdma-arena (deleted)") ||
           (!strncmp(path, "/dev/", strlen("/dev/")) && !stat(path, &status) &&
            S_ISCHR(status.st_mode));
}

static bool list_up_to(uintptr_t end, struct mesh_error *error)
{
    struct mesh_mappings mapping;
    uint64_t now = mesh_now();
    if (!mesh_mappings_open(&mapping, error))
        return false;
    listing.begun_at = now;
    listing.end = end;
    listing.count = 0;
    while (mesh_mappings_next(&mapping) && mapping.start < end) {
        if (is_private(mapping.path))
            continue;
        if (listing.count == listing.capacity)
            listing.shared = mesh_grow(listing.shared, &listing.capacity, sizeof *listing.shared);
        listing.shared[listing.count++] = (struct mesh_pages){mapping.start, mapping.end};
    }
    mesh_mappings_close(&mapping);
    return true;
}

bool mesh_pages_find_shared(const void *base, uint64_t length, uint64_t since, bool *is_shared,
                            struct mesh_error *error)
{
    struct mesh_pages pages = mesh_pages_of(base, length);
    pthread_mutex_lock(&listing.lock);
    /* Tensors mostly lie below the libraries, so a first listing stops early. */
    bool ok = listing.begun_at <= since
                  ? list_up_to(pages.end, error)
                  : pages.end <= listing.end || list_up_to(UINTPTR_MAX, error);
    *is_shared = false;
    for (size_t i = 0; i < listing.count && listing.shared[i].start < pages.end; i++)
        *is_shared |= listing.shared[i].end > pages.start;
    pthread_mutex_unlock(&listing.lock);
    return ok;
}
