#include "link/leases.h"

#include <errno.h>
#include <sys/random.h>

#include "link/context.h"

/* A sweep only frees memory, so it may be late. This bounds how often it visits every lease. */
#define SWEEP_DELAY MESH_SECOND

void mesh_leases_init(struct mesh_leases *leases)
{
    pthread_mutex_init(&leases->lock, NULL);
    mesh_list_init(&leases->all);
    leases->sweeps_at = MESH_NEVER;
}

void mesh_lease_unref(struct mesh_lease *lease)
{
    if (atomic_fetch_sub(&lease->refs, 1) == 1)
        free(lease);
}

/* These three need the lock. */

static void end(struct mesh_leases *leases, struct mesh_lease *lease)
{
    lease->ends_at = 0;
    if (!mesh_list_is_linked(&lease->node))
        return;
    mesh_list_remove(&lease->node);
    mesh_map_remove(&leases->by_key, lease->id.key);
    mesh_lease_unref(lease);
}

/* Returns whether the monitor thread must learn of the new time. */
static bool set_end(struct mesh_leases *leases, struct mesh_lease *lease, uint64_t ends_at)
{
    bool is_sooner = ends_at < lease->ends_at,
         sweeps_sooner = ends_at + SWEEP_DELAY < leases->sweeps_at;
    lease->ends_at = ends_at;
    if (sweeps_sooner)
        leases->sweeps_at = ends_at + SWEEP_DELAY;
    return sweeps_sooner || (is_sooner && atomic_load(&lease->writers));
}

static struct mesh_lease *find_live(struct mesh_leases *leases, struct mesh_lease_id id)
{
    struct mesh_lease *lease = mesh_map_get(&leases->by_key, id.key);
    return lease && lease->id.secret == id.secret && mesh_now() < lease->ends_at ? lease : NULL;
}

void mesh_leases_end_all(struct mesh_leases *leases)
{
    pthread_mutex_lock(&leases->lock);
    MESH_LIST_EACH(struct mesh_lease, lease, &leases->all, node)
    end(leases, lease);
    mesh_map_clear(&leases->by_key);
    pthread_mutex_unlock(&leases->lock);
}

uint64_t mesh_leases_sweep(struct mesh_leases *leases, uint64_t now)
{
    pthread_mutex_lock(&leases->lock);
    if (now >= leases->sweeps_at) {
        leases->sweeps_at = MESH_NEVER;
        MESH_LIST_EACH(struct mesh_lease, lease, &leases->all, node)
        {
            if (now >= lease->ends_at)
                end(leases, lease);
            else
                leases->sweeps_at = MESH_MIN(leases->sweeps_at, lease->ends_at + SWEEP_DELAY);
        }
        if (!leases->by_key.count)
            mesh_map_clear(&leases->by_key);
    }
    uint64_t next = leases->sweeps_at;
    pthread_mutex_unlock(&leases->lock);
    return next;
}

struct mesh_lease *mesh_lease_new(struct mesh_context *context, uint64_t length,
                                  struct mesh_error *error)
{
    struct mesh_leases *leases = &context->leases;
    struct mesh_lease_id id;
    if (getentropy(&id, sizeof id)) {
        mesh_fail_call(error, MESH_OTHER, "getentropy", errno);
        return NULL;
    }
    struct mesh_lease *lease = mesh_alloc_zeroed(sizeof *lease);
    atomic_init(&lease->refs, 2);
    pthread_mutex_lock(&leases->lock);
    while (mesh_map_get(&leases->by_key, id.key))
        id.key++;
    lease->id = id;
    mesh_map_add(&leases->by_key, id.key, lease);
    mesh_list_append(&leases->all, &lease->node);
    bool must_wake = set_end(leases, lease, mesh_now() + length);
    pthread_mutex_unlock(&leases->lock);
    if (must_wake)
        mesh_context_wake_monitor(context);
    return lease;
}

bool mesh_lease_renew(struct mesh_context *context, struct mesh_lease *lease, uint64_t length)
{
    pthread_mutex_lock(&context->leases.lock);
    uint64_t now = mesh_now();
    bool is_live = now < lease->ends_at;
    bool must_wake = is_live && set_end(&context->leases, lease, now + length);
    pthread_mutex_unlock(&context->leases.lock);
    if (must_wake)
        mesh_context_wake_monitor(context);
    return is_live;
}

void mesh_lease_revoke(struct mesh_context *context, struct mesh_lease *lease)
{
    pthread_mutex_lock(&context->leases.lock);
    end(&context->leases, lease);
    pthread_mutex_unlock(&context->leases.lock);
    if (atomic_load(&lease->writers))
        mesh_context_wake_monitor(context);
}

uint64_t mesh_lease_end_time(struct mesh_leases *leases, struct mesh_lease *lease)
{
    pthread_mutex_lock(&leases->lock);
    uint64_t ends_at = mesh_now() < lease->ends_at ? lease->ends_at : 0;
    pthread_mutex_unlock(&leases->lock);
    return ends_at;
}

bool mesh_lease_holds_memory(struct mesh_leases *leases, struct mesh_lease *lease)
{
    /* The order matters, since only a lease that has ended gains no more writers. */
    return mesh_lease_end_time(leases, lease) || atomic_load(&lease->writers);
}

bool mesh_lease_await_writers(struct mesh_lease *lease, uint64_t deadline)
{
    uint32_t writers = atomic_load(&lease->writers);
    if (writers)
        mesh_futex_wait(&lease->writers, writers, deadline);
    return !atomic_load(&lease->writers);
}

bool mesh_leases_is_live(struct mesh_leases *leases, struct mesh_lease_id id)
{
    pthread_mutex_lock(&leases->lock);
    bool is_live = find_live(leases, id);
    pthread_mutex_unlock(&leases->lock);
    return is_live;
}

struct mesh_lease *mesh_leases_add_writer(struct mesh_leases *leases, struct mesh_lease_id id)
{
    pthread_mutex_lock(&leases->lock);
    struct mesh_lease *lease = find_live(leases, id);
    if (lease) {
        atomic_fetch_add(&lease->refs, 1);
        atomic_fetch_add(&lease->writers, 1);
    }
    pthread_mutex_unlock(&leases->lock);
    return lease;
}

void mesh_lease_remove_writer(struct mesh_lease *lease)
{
    if (atomic_fetch_sub(&lease->writers, 1) == 1)
        mesh_futex_wake(&lease->writers);
}
