#include "transports/rdma/memlock.h"

#include <linux/capability.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/mappings.h"

/* The reserve is half of the limit, up to this. */
#define LARGEST_RESERVE (UINT64_C(256) * MESH_MIB)

static _Atomic uint64_t charged;

static void forget_charges(void)
{
    charged = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_charges);
}

/* CAP_IPC_LOCK lifts the limit only in the first user namespace, whose inode is fixed. */
static bool is_exempt(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    char namespace[32] = "";
    return !syscall(SYS_capget, &header, sets) &&
           sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK) &&
           (readlink("/proc/self/ns/user", namespace, sizeof namespace - 1) < 0 ||
            !strcmp(namespace, "user:[4026531837]"));
}

static uint64_t current_limit(void)
{
    struct rlimit memlock;
    return getrlimit(RLIMIT_MEMLOCK, &memlock) ? RLIM_INFINITY : memlock.rlim_cur;
}

uint64_t mesh_rdma_memlock_cost(const void *base, uint64_t length)
{
    struct mesh_pages pages = mesh_pages_of(base, length);
    return pages.end - pages.start;
}

bool mesh_rdma_memlock_take(uint64_t cost)
{
    uint64_t limit = current_limit(), share = limit - MESH_MIN(limit / 2, LARGEST_RESERVE);
    if (atomic_fetch_add(&charged, cost) + cost <= share || !cost || is_exempt())
        return true;
    charged -= cost;
    return false;
}

void mesh_rdma_memlock_take_reserve(uint64_t cost)
{
    charged += cost;
}

void mesh_rdma_memlock_give_back(uint64_t cost)
{
    charged -= cost;
}

uint64_t mesh_rdma_memlock_left(void)
{
    uint64_t limit = current_limit(), used = atomic_load(&charged);
    return is_exempt() ? UINT64_MAX : limit - MESH_MIN(limit, used);
}
