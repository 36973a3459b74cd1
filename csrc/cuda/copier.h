/* Copies to, from and between devices, gathered into few driver calls; and the host buffers that
 * staged bytes pass through. Both come from pools, and belong to one thread at a time. */
#pragma once

#include "cuda/driver.h"

enum { MESH_STAGING_BYTES = 2 * MESH_MIB + 64 * MESH_KIB };

struct mesh_copier;

struct mesh_copier *mesh_copier_acquire(void);
/* Only after a finish. */
void mesh_copier_release(struct mesh_copier *copier);

/* The copy happens at some time before the next finish, in no order with the others. `gpu` is the
 * device of one side. `on_device` says that both sides are device memory. */
void mesh_copier_add(struct mesh_copier *copier, unsigned gpu, char *target, const char *source,
                     size_t length, bool on_device);
/* Sets going those that were added. */
void mesh_copier_start(struct mesh_copier *copier);
/* Afterwards they are visible to every kernel, and none is under way, even if it has failed. */
bool mesh_copier_finish(struct mesh_copier *copier, struct mesh_error *error);

/* MESH_STAGING_BYTES that are the copier's until it is given back. Pinned while the pool lasts. */
char *mesh_copier_staging_buffer(struct mesh_copier *copier, unsigned gpu);
