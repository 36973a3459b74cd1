/* A hash map from 64-bit ids to non-null pointers. Zeroed memory is an empty map. The caller does
 * any locking. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct mesh_map {
    struct mesh_map_slot {
        uint64_t key;
        void *value; /* null in a free slot */
    } *slots;
    size_t capacity, count;
};

void *mesh_map_get(const struct mesh_map *map, uint64_t key);
/* `key` must not be in the map yet. */
void mesh_map_add(struct mesh_map *map, uint64_t key, void *value);
void *mesh_map_remove(struct mesh_map *map, uint64_t key);
void mesh_map_clear(struct mesh_map *map);
