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
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fork.h"

void *mr_alloc_zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes ? bytes : 1);
    if (!memory) {
        fputs("meshrdma: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *mr_alloc_copy(const void *source, size_t bytes)
{
    return memcpy(mr_alloc_zeroed(bytes), source, bytes);
}

void *mr_grow(void *array, size_t *capacity, size_t item_bytes)
{
    size_t old_bytes = *capacity * item_bytes;
    *capacity = 2 * *capacity + 16;
    void *grown = mr_alloc_zeroed(*capacity * item_bytes);
    if (array)
        memcpy(grown, array, old_bytes);
    free(array);
    return grown;
}

void mr_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t deadline)
{
    struct timespec until = {(time_t)(deadline / MR_SECOND), (long)(deadline % MR_SECOND)};
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected,
            deadline == MR_NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
}

void mr_futex_wake(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

bool mr_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                     struct mr_error *error)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code)
        return mr_fail_call(error, MR_OTHER, "pthread_create", code);
    pthread_setname_np(*thread, name);
    return true;
}

int mr_bell_open(struct mr_error *error)
{
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bell < 0)
        mr_fail_call(error, MR_OTHER, "eventfd", errno);
    return mr_fd_own(bell);
}

void mr_bell_ring(int bell)
{
    eventfd_write(bell, 1); /* fails only on a full counter, which has rung already */
}

void mr_bell_clear(int bell)
{
    eventfd_t rings;
    eventfd_read(bell, &rings); /* fails only on a silent bell */
}

bool mr_poller_open(int *poller, int *bell, struct mr_error *error)
{
    *poller = mr_fd_own(epoll_create1(EPOLL_CLOEXEC));
    if (*poller < 0)
        return mr_fail_call(error, MR_OTHER, "epoll_create1", errno);
    *bell = mr_bell_open(error);
    if (*bell >= 0 && mr_poller_add(*poller, *bell, false, NULL, error))
        return true;
    mr_fd_close(bell);
    mr_fd_close(poller);
    return false;
}

bool mr_poller_add(int poller, int fd, bool writes, void *tag, struct mr_error *error)
{
    struct epoll_event event = {EPOLLIN | EPOLLET | (writes ? EPOLLOUT : 0), {.ptr = tag}};
    return !epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event) ||
           mr_fail_call(error, MR_OTHER, "epoll_ctl", errno);
}

void mr_poller_remove(int poller, int fd)
{
    epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL); /* fails only if it was not there */
}

int mr_poller_timeout(uint64_t now, uint64_t deadline)
{
    if (deadline == MR_NEVER)
        return -1;
    if (deadline <= now)
        return 0;
    return (int)MR_MIN((deadline - now + MR_MILLISECOND - 1) / MR_MILLISECOND, INT_MAX);
}
