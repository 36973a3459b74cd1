/* Memory that this agent has registered, and the table in which a target looks it up.
 *
 * A region ends in three steps: withdraw (it starts no more transfers of ours), revoke over each
 * link that holds it, and retire (nobody is using it; the caller may free the bytes). */
#pragma once

#include "base/map.h"
#include "memory/elements.h"

enum mesh_op { MESH_READ = 1, MESH_WRITE = 2 }; /* also the bits of an access mask */

/* A transport's hold on a region, such as a registration with one NIC. Lasts until retirement. */
struct mesh_memh {
    struct mesh_memh *next;
    const void *owner;
    void (*release)(struct mesh_memh *memh);
};

struct mesh_region {
    uint64_t id; /* never reused within a run */
    char *base;
    uint64_t length;
    unsigned access;      /* what peers may do */
    bool writable;        /* whether our own reads may land here */
    bool is_private;      /* the agent ends it when it likes, so no transfer may borrow it */
    unsigned gpu;         /* as in cuda/driver.h; if not 0, the CPU must never touch `base` */
    int64_t arena_offset; /* its place in the file that same-host peers can map, or -1 */
    char *name;
    struct mesh_elements *elements; /* null unless it has gaps */

    struct mesh_regions *table; /* null in a passing region, which its last leave frees */
    atomic_bool withdrawn;
    _Atomic uint32_t users;
    pthread_mutex_t memh_lock;
    _Atomic(struct mesh_memh *) memhs;
};

struct mesh_regions {
    pthread_mutex_t lock;
    struct mesh_map by_id;
    uint64_t last_id;
    struct mesh_region **by_address; /* sorted */
    size_t count, capacity;
};

/* Takes the descriptive fields from `model`, copies its name, and takes over its elements. */
struct mesh_region *mesh_region_add(struct mesh_regions *table, const struct mesh_region *model);
bool mesh_region_retire(struct mesh_region *region, uint64_t deadline); /* false: still in use */
void mesh_region_free(struct mesh_region *region);                      /* only once retired */

/* The bytes may be touched only between an enter and its leave. Null: no such region. */
struct mesh_region *mesh_regions_acquire(struct mesh_regions *table, uint64_t id);
/* A registered region that covers the range, or else a passing one made for it. */
struct mesh_region *mesh_regions_acquire_range(struct mesh_regions *table, char *base,
                                               uint64_t length, bool writable, unsigned gpu);
struct mesh_region *mesh_region_new_temporary(char *base, uint64_t length, bool writable,
                                              unsigned gpu);
void mesh_region_acquire(struct mesh_region *region);
void mesh_region_release(struct mesh_region *region);

void mesh_region_add_memh(struct mesh_region *region, struct mesh_memh *memh); /* hold `pinning` */

static inline struct mesh_memh *mesh_region_memh(struct mesh_region *region, const void *owner)
{
    struct mesh_memh *memh = atomic_load_explicit(&region->memhs, memory_order_acquire);
    while (memh && memh->owner != owner)
        memh = memh->next;
    return memh;
}

static inline bool mesh_region_is_temporary(const struct mesh_region *region)
{
    return !region->table;
}

static inline bool mesh_range_fits(uint64_t offset, uint64_t length, uint64_t limit)
{
    return offset <= limit && length <= limit - offset;
}
