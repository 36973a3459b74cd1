#include "base/map.h"

#include <stdlib.h>

#include "base/system.h"

static size_t home_of(const struct mesh_map *map, uint64_t key)
{
    return (size_t)(key * UINT64_C(0x9e3779b97f4a7c15) >> 32) & (map->capacity - 1);
}

/* Returns the slot that holds `key`, or the free slot where it would go. */
static size_t probe(const struct mesh_map *map, uint64_t key)
{
    size_t at = home_of(map, key);
    while (map->slots[at].value && map->slots[at].key != key)
        at = (at + 1) & (map->capacity - 1);
    return at;
}

void *mesh_map_get(const struct mesh_map *map, uint64_t key)
{
    return map->count ? map->slots[probe(map, key)].value : NULL;
}

static void grow(struct mesh_map *map)
{
    struct mesh_map old = *map;
    map->capacity = old.capacity ? 2 * old.capacity : 16;
    map->slots = mesh_alloc_zeroed(map->capacity * sizeof *map->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].value)
            map->slots[probe(map, old.slots[i].key)] = old.slots[i];
    free(old.slots);
}

void mesh_map_add(struct mesh_map *map, uint64_t key, void *value)
{
    if (2 * map->count >= map->capacity)
        grow(map);
    map->slots[probe(map, key)] = (struct mesh_map_slot){key, value};
    map->count++;
}

void *mesh_map_remove(struct mesh_map *map, uint64_t key)
{
    void *value = mesh_map_get(map, key);
    if (!value)
        return NULL;
    size_t mask = map->capacity - 1, hole = probe(map, key);
    /* Pull later entries back, so that no probe stops at the hole before reaching them. */
    for (size_t at = (hole + 1) & mask; map->slots[at].value; at = (at + 1) & mask) {
        if (((at - home_of(map, map->slots[at].key)) & mask) >= ((at - hole) & mask)) {
            map->slots[hole] = map->slots[at];
            hole = at;
        }
    }
    map->slots[hole].value = NULL;
    map->count--;
    return value;
}

void mesh_map_clear(struct mesh_map *map)
{
    free(map->slots);
    *map = (struct mesh_map){0};
}
