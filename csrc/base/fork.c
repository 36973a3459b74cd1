#include "base/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

enum { TRACKED_FDS = 1 << 20 }; /* the kernel's default ceiling, fs.nr_open */

unsigned mesh_fork_depth;
static _Atomic uint64_t owned[TRACKED_FDS / 64];
static atomic_int owned_count;

int mesh_fd_own(int fd)
{
    if (fd >= 0 && fd < TRACKED_FDS)
        owned_count += !(atomic_fetch_or(&owned[fd / 64], UINT64_C(1) << fd % 64) >> fd % 64 & 1);
    return fd;
}

void mesh_fd_disown(int fd)
{
    if (fd >= 0 && fd < TRACKED_FDS)
        owned_count -=
            (int)(atomic_fetch_and(&owned[fd / 64], ~(UINT64_C(1) << fd % 64)) >> fd % 64 & 1);
}

int mesh_fd_owned_count(void)
{
    return owned_count;
}

void mesh_fd_close(int *fd)
{
    if (*fd < 0)
        return;
    mesh_fd_disown(*fd);
    close(*fd);
    *fd = -1;
}

static void after_fork_in_child(void)
{
    mesh_fork_depth++;
    owned_count = 0;
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int word = 0; word < TRACKED_FDS / 64; word++) {
        if (!atomic_load(&owned[word]))
            continue;
        for (uint64_t bits = atomic_exchange(&owned[word], 0); bits; bits &= bits - 1) {
            int fd = word * 64 + __builtin_ctzll(bits);
            /* The number stays in use, so that a late close cannot hit a file that the child
             * opened. */
            if (null < 0 || dup3(null, fd, O_CLOEXEC) < 0)
                close(fd);
        }
    }
    if (null >= 0)
        close(null);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}
