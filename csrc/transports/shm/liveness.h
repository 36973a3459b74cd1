/* The liveness futex shows a same-host peer, without a system call, whether this agent still
 * exists.
 *
 * A thread registers one shared word as a robust futex that it owns, and then only sleeps. However
 * that thread ends, the kernel sets a bit in the word, and does so before the process id can be
 * reused. */
#pragma once

#include <linux/futex.h>

#include "base/system.h"

struct mesh_liveness {
    int fd; /* a file of one page that starts with the word, for peers to map */
    _Atomic uint32_t *word;
    _Atomic uint32_t phase;
    int start_error;
    pthread_t thread;
    struct robust_list_head head;
    struct robust_list entry;
};

struct mesh_liveness *mesh_liveness_start(struct mesh_error *error);
void mesh_liveness_stop(struct mesh_liveness *liveness);

static inline bool mesh_liveness_is_dead(const _Atomic uint32_t *word)
{
    return atomic_load_explicit(word, memory_order_acquire) & FUTEX_OWNER_DIED;
}
