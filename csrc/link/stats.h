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

static inline void mesh_counts_add_success(struct mesh_counts *counts, enum mesh_op op,
                                           uint64_t bytes, uint64_t latency)
{
    unsigned bucket = 0;
    while (bucket < MESH_LATENCY_BUCKETS - 1 && latency > (uint64_t)MESH_MICROSECOND << 2 * bucket)
        bucket++;
    counts->transfers[op == MESH_WRITE]++;
    counts->bytes[op == MESH_WRITE] += bytes;
    counts->latencies[bucket]++;
    counts->nanoseconds += latency;
}
