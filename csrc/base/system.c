#include "base/system.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fork.h"

static void *or_abort(void *memory)
{
    if (!memory) {
        fputs("meshrdma: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *mesh_alloc(size_t bytes)
{
    return or_abort(malloc(bytes));
}

void *mesh_alloc_zeroed(size_t bytes)
{
    return or_abort(calloc(1, bytes ? bytes : 1));
}

void *mesh_alloc_copy(const void *source, size_t bytes)
{
    return memcpy(mesh_alloc_zeroed(bytes), source, bytes);
}

void *mesh_grow(void *array, size_t *capacity, size_t item_bytes)
{
    *capacity = 2 * *capacity + 16;
    return or_abort(reallocarray(array, *capacity, item_bytes));
}

void *mesh_buffers_map(size_t bytes, struct mesh_error *error)
{
    void *buffers = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED) {
        mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "mapping a link's buffers", errno);
        return NULL;
    }
    madvise(buffers, bytes, MADV_NOHUGEPAGE); /* This is only a hint, and may be refused. */
    return buffers;
}

void mesh_buffers_unmap(void *buffers, size_t bytes)
{
    munmap(buffers, bytes);
}

void mesh_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t deadline)
{
    struct timespec until = {(time_t)(deadline / MESH_SECOND), (long)(deadline % MESH_SECOND)};
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected,
            deadline == MESH_NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
}

void mesh_futex_wake(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

bool mesh_thread_start(pthread_t *thread, const char *name, void *(*thread_main)(void *),
                       void *argument, struct mesh_error *error)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(thread, NULL, thread_main, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code)
        return mesh_fail(error, MESH_OUT_OF_RESOURCES,
                         "cannot start the thread %s: %s; check `ulimit -u`, `ulimit -v` and the "
                         "cgroup's pids.max",
                         name, strerror(code));
    pthread_setname_np(*thread, name);
    return true;
}

int mesh_doorbell_open(struct mesh_error *error)
{
    int doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (doorbell < 0)
        mesh_fail_call(error, MESH_OTHER, "eventfd", errno);
    return mesh_fd_own(doorbell);
}

void mesh_doorbell_ring(int doorbell)
{
    eventfd_write(doorbell, 1); /* This fails only on a full counter, which has rung already. */
}

void mesh_doorbell_clear(int doorbell)
{
    eventfd_t rings;
    eventfd_read(doorbell, &rings); /* This fails only if the doorbell has not rung. */
}

bool mesh_poller_open(int *poller, int *doorbell, struct mesh_error *error)
{
    *poller = mesh_fd_own(epoll_create1(EPOLL_CLOEXEC));
    if (*poller < 0)
        return mesh_fail_call(error, MESH_OTHER, "epoll_create1", errno);
    *doorbell = mesh_doorbell_open(error);
    if (*doorbell >= 0 && mesh_poller_add(*poller, *doorbell, false, NULL, error))
        return true;
    mesh_fd_close(doorbell);
    mesh_fd_close(poller);
    return false;
}

bool mesh_poller_add(int poller, int fd, bool writes, void *tag, struct mesh_error *error)
{
    struct epoll_event event = {EPOLLIN | EPOLLET | (writes ? EPOLLOUT : 0), {.ptr = tag}};
    return !epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event) ||
           mesh_fail_call(error, MESH_OTHER, "epoll_ctl", errno);
}

void mesh_poller_remove(int poller, int fd)
{
    epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL); /* This fails only if `fd` was not there. */
}

int mesh_poller_timeout(uint64_t now, uint64_t deadline)
{
    if (deadline == MESH_NEVER)
        return -1;
    if (deadline <= now)
        return 0;
    return (int)MESH_MIN((deadline - now + MESH_MILLISECOND - 1) / MESH_MILLISECOND, INT_MAX);
}
