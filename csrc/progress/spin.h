/* Decides whether a thread with nothing to do may poll for a moment before it sleeps.
 *
 * Polling beats a wake-up several times over, but only while the other end has a core of its own.
 * A thread whose spins keep running out therefore skips ever more of them. */
#pragma once

#include <stdbool.h>

#include "base/system.h"

#define MESH_SPIN_TIME (60 * MESH_MICROSECOND)
#define MESH_SPIN_TIME_BULK (250 * MESH_MICROSECOND) /* while a stream of slices is under way */
/* For a caller whose recent spins have run out. Where a wake-up takes longer than a spin, as on a
 * busy hypervisor, two ends that both sleep would otherwise never find each other polling again. */
#define MESH_SPIN_TIME_AFTER_MISS (600 * MESH_MICROSECOND)

/* One thread's record of spins that ran out. Zeroed memory is an empty record. */
struct mesh_spin {
    unsigned misses, skips;
};

bool mesh_spin_begin(struct mesh_spin *spin);
/* Call this only after mesh_spin_begin has returned true. */
void mesh_spin_end(struct mesh_spin *spin, bool paid_off);
unsigned mesh_usable_cores(void);

static inline void mesh_spin_pause(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
