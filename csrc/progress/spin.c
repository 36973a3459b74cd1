#include "progress/spin.h"

#include <sched.h>
#include <unistd.h>

enum { FREE_MISSES = 2, MAX_MISSES = FREE_MISSES + 8 };

static atomic_uint spinners, spinner_limit;

unsigned mesh_usable_cores(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        /* The machine has more cores than cpu_set_t holds. */
        return (unsigned)sysconf(_SC_NPROCESSORS_ONLN);
    return (unsigned)CPU_COUNT(&allowed);
}

bool mesh_spin_begin(struct mesh_spin *spin)
{
    if (spin->skips) {
        spin->skips--;
        return false;
    }
    if (atomic_fetch_add_explicit(&spinners, 1, memory_order_relaxed) <
        atomic_load_explicit(&spinner_limit, memory_order_relaxed))
        return true;
    atomic_fetch_sub_explicit(&spinners, 1, memory_order_relaxed);
    return false;
}

void mesh_spin_end(struct mesh_spin *spin, bool paid_off)
{
    atomic_fetch_sub_explicit(&spinners, 1, memory_order_relaxed);
    if (paid_off) {
        spin->misses /= 2;
        return;
    }
    spin->misses = MESH_MIN(spin->misses + 1, MAX_MISSES);
    if (spin->misses > FREE_MISSES)
        spin->skips = 1u << (spin->misses - FREE_MISSES);
}

static void reset(void)
{
    atomic_store(&spinners, 0);
    atomic_store(&spinner_limit, mesh_usable_cores());
}

__attribute__((constructor)) static void start(void)
{
    reset();
    pthread_atfork(NULL, NULL, reset); /* The spinning threads do not exist in a child. */
}
