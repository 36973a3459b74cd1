#include "memory/region.h"

#include <stdlib.h>
#include <string.h>

/* This bit of `users` asks the last user to wake the thread that is retiring the region. */
#define RETIRING (UINT32_C(1) << 31)

/* Tensors may overlap, so the nearest region below an address need not be the one that covers it.
 */
enum { NEIGHBOURS_TRIED = 4 };

/* These three need the table's lock. */
static size_t count_up_to(const struct mesh_regions *table, const char *address)
{
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)table->by_address[middle]->base <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void index_by_address(struct mesh_regions *table, struct mesh_region *region)
{
    if (table->count == table->capacity)
        table->by_address = mesh_grow(table->by_address, &table->capacity, sizeof region);
    size_t at = count_up_to(table, region->base);
    struct mesh_region **place = table->by_address + at;
    memmove(place + 1, place, (table->count++ - at) * sizeof *place);
    *place = region;
}

static void unindex_by_address(struct mesh_regions *table, const struct mesh_region *region)
{
    size_t at = count_up_to(table, region->base);
    while (table->by_address[--at] != region)
        continue;
    struct mesh_region **place = table->by_address + at;
    memmove(place, place + 1, (--table->count - at) * sizeof *place);
}

struct mesh_region *mesh_region_add(struct mesh_regions *table, const struct mesh_region *model)
{
    struct mesh_region *region = mesh_alloc_copy(model, sizeof *model);
    region->name = mesh_alloc_copy(model->name, strlen(model->name) + 1);
    region->table = table;
    region->added_at = mesh_now();
    region->backing =
        region->gpu ? mesh_gpu_backing_new(region->gpu, region->base, region->length) : NULL;
    pthread_mutex_init(&region->memh_lock, NULL);

    pthread_mutex_lock(&table->lock);
    region->id = ++table->last_id;
    mesh_map_add(&table->by_id, region->id, region);
    index_by_address(table, region);
    pthread_mutex_unlock(&table->lock);
    return region;
}

struct mesh_region *mesh_regions_acquire(struct mesh_regions *table, uint64_t id)
{
    pthread_mutex_lock(&table->lock);
    struct mesh_region *region = mesh_map_get(&table->by_id, id);
    if (region)
        mesh_region_acquire(region);
    pthread_mutex_unlock(&table->lock);
    return region;
}

struct mesh_region *mesh_regions_acquire_range(struct mesh_regions *table, char *base,
                                               uint64_t length, bool writable, unsigned gpu)
{
    struct mesh_region *found = NULL;
    pthread_mutex_lock(&table->lock);
    size_t at = count_up_to(table, base);
    for (int tries = 0; !found && at && tries < NEIGHBOURS_TRIED; tries++) {
        struct mesh_region *region = table->by_address[--at];
        if (mesh_range_fits((uintptr_t)base - (uintptr_t)region->base, length, region->length) &&
            region->writable >= writable && region->gpu == gpu && !region->is_private &&
            !atomic_load(&region->withdrawn))
            mesh_region_acquire(found = region);
    }
    pthread_mutex_unlock(&table->lock);
    return found ? found : mesh_region_new_temporary(base, length, writable, gpu);
}

struct mesh_region *mesh_region_new_temporary(char *base, uint64_t length, bool writable,
                                              unsigned gpu)
{
    struct mesh_region temporary = {.base = base,
                                    .length = length,
                                    .writable = writable,
                                    .gpu = gpu,
                                    .arena_offset = -1,
                                    .name = "(a tensor that is not registered)",
                                    .users = 1,
                                    .memh_lock = PTHREAD_MUTEX_INITIALIZER};
    return mesh_alloc_copy(&temporary, sizeof temporary);
}

static void release_memhs(struct mesh_region *region)
{
    for (struct mesh_memh *memh = atomic_exchange(&region->memhs, NULL), *next; memh; memh = next) {
        next = memh->next;
        memh->release(memh);
    }
}

void mesh_region_acquire(struct mesh_region *region)
{
    atomic_fetch_add(&region->users, 1);
}

void mesh_region_release(struct mesh_region *region)
{
    bool is_temporary = mesh_region_is_temporary(region);
    /* Another thread may free the region after this line. The wake-up uses only its address. */
    uint32_t users = atomic_fetch_sub(&region->users, 1);
    if (users == (RETIRING | 1)) {
        mesh_futex_wake(&region->users);
    } else if (is_temporary && users == 1) {
        release_memhs(region);
        free(region);
    }
}

void mesh_region_add_memh(struct mesh_region *region, struct mesh_memh *memh)
{
    memh->next = atomic_load(&region->memhs);
    atomic_store(&region->memhs, memh);
}

bool mesh_region_retire(struct mesh_region *region, uint64_t deadline)
{
    atomic_store(&region->withdrawn, true);
    pthread_mutex_lock(&region->table->lock);
    if (mesh_map_remove(&region->table->by_id, region->id))
        unindex_by_address(region->table, region);
    pthread_mutex_unlock(&region->table->lock);

    atomic_fetch_or(&region->users, RETIRING);
    for (uint32_t users; (users = atomic_load(&region->users)) != RETIRING;) {
        if (mesh_now() >= deadline)
            return false;
        mesh_futex_wait(&region->users, users, deadline);
    }
    release_memhs(region);
    return true;
}

void mesh_region_free(struct mesh_region *region)
{
    pthread_mutex_destroy(&region->memh_lock);
    mesh_gpu_backing_free(region->backing);
    free(region->elements);
    free(region->name);
    free(region);
}
