/* Statistics of the transfers with one peer, since the agent last took them. The peer's lock guards
 * them. */
#pragma once

#include "base/error.h"
#include "base/system.h"
#include "memory/region.h"

/* Bucket i holds latencies up to 4^i microseconds, and the last one the rest. */
enum { MESH_LATENCY_BUCKETS = 14 };

struct mesh_counts {
    uint64_t transfers[2], bytes[2]; /* successful reads, then successful writes */
    uint64_t errors[MESH_STATUS_COUNT];
    uint64_t latencies[MESH_LATENCY_BUCKETS];
    uint64_t nanoseconds;
};

struct mesh_stats {
    struct mesh_counts counts;
    unsigned small_begun;
    uint64_t small_latency; /* the latency of the last small transfer that was timed */
};

/* Reading the clock twice would slow the quickest reads by a sixth. So only some small transfers
 * are timed, and each stands for those that follow it. Returns the time, or 0 if this one is not
 * timed. */
static inline uint64_t mesh_stats_begin(struct mesh_stats *stats, uint64_t bytes)
{
    bool is_timed = bytes > 4 * MESH_KIB || !stats->small_latency || ++stats->small_begun % 16 == 0;
    return is_timed ? mesh_now() : 0;
}

static inline void mesh_stats_success(struct mesh_stats *stats, enum mesh_op op, uint64_t bytes,
                                      uint64_t begun_at)
{
    uint64_t latency = begun_at ? mesh_now() - begun_at : stats->small_latency;
    if (bytes <= 4 * MESH_KIB)
        stats->small_latency = latency;
    unsigned bucket = 0;
    while (bucket < MESH_LATENCY_BUCKETS - 1 && latency > (uint64_t)MESH_MICROSECOND << 2 * bucket)
        bucket++;
    struct mesh_counts *counts = &stats->counts;
    counts->transfers[op == MESH_WRITE]++;
    counts->bytes[op == MESH_WRITE] += bytes;
    counts->latencies[bucket]++;
    counts->nanoseconds += latency;
}
