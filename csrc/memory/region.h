/* A region is a range of memory that this agent has registered. This file also has the table in
 * which a target looks regions up.
 *
 * A region ends in three steps:
 * - Withdraw: it starts no more transfers of ours.
 * - Revoke: each peer that has its rkey is told to stop using it (link/remotes.h).
 * - Retire: once no user is left, the owner may free the bytes. */
#pragma once

#include "base/map.h"
#include "cuda/backing.h"
#include "memory/elements.h"

enum mesh_op { MESH_READ = 1, MESH_WRITE = 2 }; /* also the bits of an access mask */

/* A memory handle is a transport's state for one region, such as its registration with one NIC. It
 * lasts until the region is retired. Transports extend this structure. */
struct mesh_memh {
    struct mesh_memh *next;
    const void *owner;
    void (*release)(struct mesh_memh *memh);
};

struct mesh_region {
    uint64_t id; /* never reused by this agent */
    char *base;
    uint64_t length;
    unsigned access; /* what peers may do */
    bool writable;   /* whether our own reads may land here */
    bool is_private; /* The agent may end it at any time, so no lookup by address may use it. */
    unsigned gpu;    /* As in cuda/driver.h. If it is not 0, the CPU must never touch `base`. */
    struct mesh_gpu_backing *backing; /* owned; null unless it is registered and remappable */
    int64_t arena_offset; /* its offset in the file that same-host peers can map, or -1 */
    uint64_t added_at;
    char *name;
    struct mesh_elements *elements; /* null unless it has gaps */

    /* Null in a temporary region. Such a region stands for unregistered memory during one transfer,
     * and its last release frees it. */
    struct mesh_regions *table;
    atomic_bool withdrawn;
    _Atomic uint32_t users;
    atomic_bool has_locked_pages; /* A NIC has pinned it, and mlock has taken effect. */
    pthread_mutex_t memh_lock;
    _Atomic(struct mesh_memh *) memhs;
};

struct mesh_regions {
    pthread_mutex_t lock;
    struct mesh_map by_id;
    uint64_t last_id;
    struct mesh_region **by_address; /* sorted by `base` */
    size_t count, capacity;
};

/* Takes the descriptive fields from `model`, copies its name, and takes over its elements. */
struct mesh_region *mesh_region_add(struct mesh_regions *table, const struct mesh_region *model);
/* Waits until the region has no users. Returns false if it still has some at the deadline. */
bool mesh_region_retire(struct mesh_region *region, uint64_t deadline);
/* The region must have been retired. */
void mesh_region_free(struct mesh_region *region);

/* A region's bytes may be touched only between an acquire and its release. This one returns null if
 * there is no such region. */
struct mesh_region *mesh_regions_acquire(struct mesh_regions *table, uint64_t id);
/* Acquires a registered region that covers the range, or else makes a temporary one for it. The
 * registered one may have been remapped (see plan/footprint.h). */
struct mesh_region *mesh_regions_acquire_range(struct mesh_regions *table, char *base,
                                               uint64_t length, bool writable, unsigned gpu);
struct mesh_region *mesh_region_new_temporary(char *base, uint64_t length, bool writable,
                                              unsigned gpu);
void mesh_region_acquire(struct mesh_region *region);
void mesh_region_release(struct mesh_region *region);

/* The caller must hold `memh_lock`. */
void mesh_region_add_memh(struct mesh_region *region, struct mesh_memh *memh);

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

static inline bool mesh_region_is_remapped_at(const struct mesh_region *region, uint64_t offset,
                                              uint64_t length)
{
    return region->backing &&
           mesh_gpu_backing_has_changed(region->backing, region->base + offset, length);
}

static inline bool mesh_region_is_remapped(const struct mesh_region *region)
{
    return mesh_region_is_remapped_at(region, 0, region->length);
}

static inline bool mesh_range_fits(uint64_t offset, uint64_t length, uint64_t limit)
{
    return offset <= limit && length <= limit - offset;
}
