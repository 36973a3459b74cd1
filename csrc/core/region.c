#include "core/region.h"

#include <stdlib.h>
#include <string.h>

#define RETIRING (UINT32_C(1) << 31) /* in `users`: wake the retirer when the last one leaves */

/* Tensors may overlap, so the nearest region below an address need not be the one that covers it.
 */
enum { NEIGHBOURS_TRIED = 4 };

/* These three need the table's lock. */
static size_t count_up_to(const struct mr_regions *table, const char *address)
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

static void index_by_address(struct mr_regions *table, struct mr_region *region)
{
    if (table->count == table->capacity)
        table->by_address = mr_grow(table->by_address, &table->capacity, sizeof region);
    size_t at = count_up_to(table, region->base);
    struct mr_region **place = table->by_address + at;
    memmove(place + 1, place, (table->count++ - at) * sizeof *place);
    *place = region;
}

static void unindex_by_address(struct mr_regions *table, const struct mr_region *region)
{
    size_t at = count_up_to(table, region->base);
    while (table->by_address[--at] != region)
        continue;
    struct mr_region **place = table->by_address + at;
    memmove(place, place + 1, (--table->count - at) * sizeof *place);
}

struct mr_region *mr_region_add(struct mr_regions *table, const struct mr_region *model)
{
    struct mr_region *region = mr_alloc_copy(model, sizeof *model);
    region->name = mr_alloc_copy(model->name, strlen(model->name) + 1);
    region->table = table;
    pthread_mutex_init(&region->pinning, NULL);

    pthread_mutex_lock(&table->lock);
    region->id = ++table->last_id;
    mr_map_add(&table->by_id, region->id, region);
    index_by_address(table, region);
    pthread_mutex_unlock(&table->lock);
    return region;
}

struct mr_region *mr_regions_enter(struct mr_regions *table, uint64_t id)
{
    pthread_mutex_lock(&table->lock);
    struct mr_region *region = mr_map_get(&table->by_id, id);
    if (region)
        mr_region_enter(region);
    pthread_mutex_unlock(&table->lock);
    return region;
}

struct mr_region *mr_regions_enter_range(struct mr_regions *table, char *base, uint64_t length,
                                         bool writable, unsigned gpu)
{
    struct mr_region *found = NULL;
    pthread_mutex_lock(&table->lock);
    size_t at = count_up_to(table, base);
    for (int tries = 0; !found && at && tries < NEIGHBOURS_TRIED; tries++) {
        struct mr_region *region = table->by_address[--at];
        if (mr_range_fits((uintptr_t)base - (uintptr_t)region->base, length, region->length) &&
            region->writable >= writable && region->gpu == gpu && !region->is_private &&
            !atomic_load(&region->withdrawn))
            mr_region_enter(found = region);
    }
    pthread_mutex_unlock(&table->lock);
    return found ? found : mr_region_enter_passing(base, length, writable, gpu);
}

struct mr_region *mr_region_enter_passing(char *base, uint64_t length, bool writable, unsigned gpu)
{
    struct mr_region passing = {.base = base,
                                .length = length,
                                .writable = writable,
                                .gpu = gpu,
                                .arena_offset = -1,
                                .name = "(a tensor that is not registered)",
                                .users = 1,
                                .pinning = PTHREAD_MUTEX_INITIALIZER};
    return mr_alloc_copy(&passing, sizeof passing);
}

static void release_pins(struct mr_region *region)
{
    for (struct mr_pin *pin = atomic_exchange(&region->pins, NULL), *next; pin; pin = next) {
        next = pin->next;
        pin->release(pin);
    }
}

void mr_region_enter(struct mr_region *region)
{
    atomic_fetch_add(&region->users, 1);
}

void mr_region_leave(struct mr_region *region)
{
    bool is_passing = mr_region_is_passing(region);
    /* The region may be freed from here on; a wake-up uses only its address. */
    uint32_t users = atomic_fetch_sub(&region->users, 1);
    if (users == (RETIRING | 1)) {
        mr_futex_wake(&region->users);
    } else if (is_passing && users == 1) {
        release_pins(region);
        free(region);
    }
}

void mr_region_add_pin(struct mr_region *region, struct mr_pin *pin)
{
    pin->next = atomic_load(&region->pins);
    atomic_store(&region->pins, pin);
}

bool mr_region_retire(struct mr_region *region, uint64_t deadline)
{
    atomic_store(&region->withdrawn, true);
    pthread_mutex_lock(&region->table->lock);
    if (mr_map_remove(&region->table->by_id, region->id))
        unindex_by_address(region->table, region);
    pthread_mutex_unlock(&region->table->lock);

    atomic_fetch_or(&region->users, RETIRING);
    for (uint32_t users; (users = atomic_load(&region->users)) != RETIRING;) {
        if (mr_now() >= deadline)
            return false;
        mr_futex_wait(&region->users, users, deadline);
    }
    release_pins(region);
    return true;
}

void mr_region_free(struct mr_region *region)
{
    pthread_mutex_destroy(&region->pinning);
    free(region->elements);
    free(region->name);
    free(region);
}
