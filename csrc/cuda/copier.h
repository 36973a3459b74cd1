/* A copier batches copies to, from and between GPUs into few driver calls. It can also have a
 * staging buffer, which is the host memory that GPU data passes through when a transport cannot
 * reach the GPU. Copiers come from a pool, and each belongs to one thread at a time. */
#pragma once

#include "cuda/driver.h"

enum { MESH_STAGING_BYTES = 2 * MESH_MIB + 64 * MESH_KIB };

struct mesh_copier;

struct mesh_copier *mesh_copier_acquire(void);
/* Calls mesh_copier_finish, and returns the copier to the pool even if that fails. */
bool mesh_copier_release(struct mesh_copier *copier, struct mesh_error *error);

/* Adds a copy, which happens at some time before mesh_copier_finish returns, in no particular
 * order. `gpu` is the device of one side. `on_device` says that both sides are device memory. */
void mesh_copier_add(struct mesh_copier *copier, unsigned gpu, char *target, const char *source,
                     size_t length, bool on_device);
/* Starts the copies that have been added. */
void mesh_copier_start(struct mesh_copier *copier);
/* Waits for the copies, which are then visible to every kernel. Even if this fails, no copy is
 * under way afterwards. */
bool mesh_copier_finish(struct mesh_copier *copier, struct mesh_error *error);

/* Returns a buffer of MESH_STAGING_BYTES that is valid until the copier is released. It is pinned,
 * unless too many others are. */
char *mesh_copier_staging_buffer(struct mesh_copier *copier, unsigned gpu);
