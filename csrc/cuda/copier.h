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
 * order. One side may be on the host. A CUDA IPC mapping is on the GPU that opened it. */
void mesh_copier_add(struct mesh_copier *copier, unsigned target_gpu, char *target,
                     unsigned source_gpu, const char *source, size_t length);
/* Starts the copies that have been added. */
void mesh_copier_start(struct mesh_copier *copier);
/* Waits for the copies, which are then visible to every kernel. Even if this fails, no copy is
 * under way afterwards. */
bool mesh_copier_finish(struct mesh_copier *copier, struct mesh_error *error);

/* Returns a pinned buffer of MESH_STAGING_BYTES that is valid until the copier is released, or
 * null if no more can be had. It never waits for one, since a frozen peer may keep its lane's. */
char *mesh_copier_staging_buffer(struct mesh_copier *copier, unsigned gpu);
