/* Thin helpers over libc and the kernel. Times are nanoseconds on the monotonic clock. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/uio.h>
#include <time.h>

#include "base/error.h"

#define MESH_MIN(a, b) ((a) < (b) ? (a) : (b))
#define MESH_MAX(a, b) ((a) > (b) ? (a) : (b))
#define MESH_COUNT(array) (sizeof(array) / sizeof *(array))

#define MESH_KIB 1024u
#define MESH_MIB (1024u * MESH_KIB)
#define MESH_CACHE_LINE 128 /* two lines, since x86 prefetches them in pairs */

#define MESH_MICROSECOND UINT64_C(1000)
#define MESH_MILLISECOND (1000 * MESH_MICROSECOND)
#define MESH_SECOND (1000 * MESH_MILLISECOND)
#define MESH_NEVER UINT64_MAX

static inline uint64_t mesh_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * MESH_SECOND + (uint64_t)now.tv_nsec;
}

/* Adds to a counter that has one writer at a time, without a locked instruction. */
static inline void mesh_count(_Atomic uint64_t *counter, int64_t change)
{
    uint64_t value = atomic_load_explicit(counter, memory_order_relaxed);
    atomic_store_explicit(counter, value + (uint64_t)change, memory_order_relaxed);
}

/* These three are for small bookkeeping, where a failure could not be reported, and they abort when
 * memory is out. Anything whose size a caller or a peer chooses uses malloc and fails with an
 * error. */
void *mesh_alloc(size_t bytes);
void *mesh_alloc_zeroed(size_t bytes);
void *mesh_alloc_copy(const void *source, size_t bytes);
/* Reallocates the array with a larger capacity. The new items are not zeroed. */
void *mesh_grow(void *array, size_t *capacity, size_t item_bytes);

/* Returns zeroed memory of which only the pages that are touched become resident, or null. */
void *mesh_buffers_map(size_t bytes, struct mesh_error *error);
void mesh_buffers_unmap(void *buffers, size_t bytes);

/* Sleeps while `*word == expected`. May return early, for instance on a signal. */
void mesh_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t deadline);
void mesh_futex_wake(_Atomic uint32_t *word);

/* Starts a thread that blocks all signals, so that they reach the application's own threads. */
bool mesh_thread_start(pthread_t *thread, const char *name, void *(*thread_main)(void *),
                       void *argument, struct mesh_error *error);

/* A doorbell is an eventfd by which one thread wakes another. Opening returns -1 on failure. */
int mesh_doorbell_open(struct mesh_error *error);
void mesh_doorbell_ring(int doorbell);
void mesh_doorbell_clear(int doorbell);

/* A poller is an edge-triggered epoll set. This opens one with a doorbell in it, whose events carry
 * a null tag. */
bool mesh_poller_open(int *poller, int *doorbell, struct mesh_error *error);
bool mesh_poller_add(int poller, int fd, bool writes, void *tag, struct mesh_error *error);
void mesh_poller_remove(int poller, int fd);
int mesh_poller_timeout(uint64_t now, uint64_t deadline);

/* Drops `length` bytes from the front of a list, and returns how many parts that used up. */
static inline unsigned mesh_iovec_advance(struct iovec *parts, size_t length)
{
    struct iovec *part = parts;
    while (length && length >= part->iov_len)
        length -= part++->iov_len;
    if (length)
        *part = (struct iovec){(char *)part->iov_base + length, part->iov_len - length};
    return (unsigned)(part - parts);
}

enum { MESH_PREFETCH_AHEAD = 3 }; /* how many pieces ahead to prefetch */

/* Prefetches the start of a later piece. The CPU cannot guess where scattered pieces begin. */
static inline void mesh_prefetch(const char *bytes, size_t length)
{
    enum { LINE = 64, MOST = 2 * MESH_KIB };
    for (size_t at = 0; at < MESH_MIN(length, MOST); at += LINE)
        __builtin_prefetch(bytes + at, 0, 2);
}
