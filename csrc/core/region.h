/* Memory that this agent has registered, and the table in which a target looks it up.
 *
 * A region ends in three steps: withdraw (it starts no more transfers of ours), revoke over each
 * link that holds it, and retire (nobody is using it; the caller may free the bytes). */
#pragma once

#include "base/map.h"
#include "core/elements.h"

enum mr_op { MR_READ = 1, MR_WRITE = 2 }; /* also the bits of an access mask */

/* A transport's hold on a region, such as a registration with one NIC. Lasts until retirement. */
struct mr_pin {
    struct mr_pin *next;
    const void *owner;
    void (*release)(struct mr_pin *pin);
};

struct mr_region {
    uint64_t id; /* never reused within a run */
    char *base;
    uint64_t length;
    unsigned access;      /* what peers may do */
    bool writable;        /* whether our own reads may land here */
    bool is_private;      /* the agent ends it when it likes, so no transfer may borrow it */
    unsigned gpu;         /* as in cuda/driver.h; if not 0, the CPU must never touch `base` */
    int64_t arena_offset; /* its place in the file that same-host peers can map, or -1 */
    char *name;
    struct mr_elements *elements; /* null unless it has gaps */

    struct mr_regions *table; /* null in a passing region, which its last leave frees */
    atomic_bool withdrawn;
    _Atomic uint32_t users;
    pthread_mutex_t pinning;
    _Atomic(struct mr_pin *) pins;
};

struct mr_regions {
    pthread_mutex_t lock;
    struct mr_map by_id;
    uint64_t last_id;
    struct mr_region **by_address; /* sorted */
    size_t count, capacity;
};

/* Takes the descriptive fields from `model`, copies its name, and takes over its elements. */
struct mr_region *mr_region_add(struct mr_regions *table, const struct mr_region *model);
bool mr_region_retire(struct mr_region *region, uint64_t deadline); /* false: still in use */
void mr_region_free(struct mr_region *region);                      /* only once retired */

/* The bytes may be touched only between an enter and its leave. Null: no such region. */
struct mr_region *mr_regions_enter(struct mr_regions *table, uint64_t id);
/* A registered region that covers the range, or else a passing one made for it. */
struct mr_region *mr_regions_enter_range(struct mr_regions *table, char *base, uint64_t length,
                                         bool writable, unsigned gpu);
struct mr_region *mr_region_enter_passing(char *base, uint64_t length, bool writable, unsigned gpu);
void mr_region_enter(struct mr_region *region);
void mr_region_leave(struct mr_region *region);

void mr_region_add_pin(struct mr_region *region, struct mr_pin *pin); /* hold `pinning` */

static inline struct mr_pin *mr_region_pin(struct mr_region *region, const void *owner)
{
    struct mr_pin *pin = atomic_load_explicit(&region->pins, memory_order_acquire);
    while (pin && pin->owner != owner)
        pin = pin->next;
    return pin;
}

static inline bool mr_region_is_passing(const struct mr_region *region)
{
    return !region->table;
}

static inline bool mr_range_fits(uint64_t offset, uint64_t length, uint64_t limit)
{
    return offset <= limit && length <= limit - offset;
}
