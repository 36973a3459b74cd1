/* The leases that this agent has given out. Any thread may call these functions, and only
 * mesh_lease_await_writers blocks. */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "base/system.h"
#include "link/lease_protocol.h"

struct mesh_context;

struct mesh_lease {
    struct mesh_lease_id id;
    atomic_uint refs;
    _Atomic uint32_t writers; /* the admitted writes that can still land; it rises under the lock */
    /* The table's lock guards these. The clock is read under it too, so that no thread finds a
     * lease live after another has found it ended. */
    uint64_t ends_at; /* 0 once it has been revoked */
    struct mesh_list node;
};

/* A lease is in the table, which holds a reference, until it is revoked or swept. */
struct mesh_leases {
    pthread_mutex_t lock; /* a leaf lock */
    struct mesh_map by_key;
    struct mesh_list all;
    uint64_t sweeps_at;
};

void mesh_leases_init(struct mesh_leases *leases);
/* Ends every lease, and frees the table's memory. */
void mesh_leases_end_all(struct mesh_leases *leases);
/* Forgets the leases that have run out, if a sweep is due. Returns the time of the next one. */
uint64_t mesh_leases_sweep(struct mesh_leases *leases, uint64_t now);

/* Returns a reference, or null. */
struct mesh_lease *mesh_lease_new(struct mesh_context *context, uint64_t length,
                                  struct mesh_error *error);
void mesh_lease_unref(struct mesh_lease *lease);
/* Returns false if the lease has ended. */
bool mesh_lease_renew(struct mesh_context *context, struct mesh_lease *lease, uint64_t length);
void mesh_lease_revoke(struct mesh_context *context, struct mesh_lease *lease);
/* Returns whether the lease has not ended, or a write under it can still land. */
bool mesh_lease_holds_memory(struct mesh_leases *leases, struct mesh_lease *lease);
/* Returns whether the lease has no writers. It may return before the deadline. */
bool mesh_lease_await_writers(struct mesh_lease *lease, uint64_t deadline);
/* Returns when the lease ends, or 0 if it has ended. */
uint64_t mesh_lease_end_time(struct mesh_leases *leases, struct mesh_lease *lease);

bool mesh_leases_is_live(struct mesh_leases *leases, struct mesh_lease_id id);
/* Counts a writer and returns a reference, or returns null if no such lease is live. */
struct mesh_lease *mesh_leases_add_writer(struct mesh_leases *leases, struct mesh_lease_id id);
void mesh_lease_remove_writer(struct mesh_lease *lease);
