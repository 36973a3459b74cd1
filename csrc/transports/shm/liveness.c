#include "transports/shm/liveness.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fork.h"
#include "transports/shm/shared.h"

enum { STARTING, RUNNING, ENDING };

static void *own_futex(void *argument)
{
    struct mesh_liveness *liveness = argument;
    /* This replaces libc's list for the thread, which is safe as it takes no robust mutex. */
    liveness->entry.next = &liveness->head.list;
    liveness->head.list.next = &liveness->entry;
    liveness->head.futex_offset = (long)((uintptr_t)liveness->word - (uintptr_t)&liveness->entry);
    atomic_store(liveness->word, (uint32_t)syscall(SYS_gettid));
    if (syscall(SYS_set_robust_list, &liveness->head, sizeof liveness->head))
        liveness->start_error = errno;
    atomic_store(&liveness->phase, RUNNING);
    mesh_futex_wake(&liveness->phase);
    while (atomic_load(&liveness->phase) == RUNNING)
        mesh_futex_wait(&liveness->phase, RUNNING, MESH_NEVER);
    return NULL;
}

static void destroy(struct mesh_liveness *liveness)
{
    if (liveness->word)
        munmap((void *)liveness->word, sizeof *liveness->word);
    mesh_fd_close(&liveness->fd);
    free(liveness);
}

struct mesh_liveness *mesh_liveness_start(struct mesh_error *error)
{
    struct mesh_liveness *liveness = mesh_alloc_zeroed(sizeof *liveness);
    liveness->fd = mesh_shared_create("meshrdma-liveness", sizeof *liveness->word, error);
    if (liveness->fd < 0 ||
        !(liveness->word = mesh_shared_map(liveness->fd, 0, sizeof *liveness->word, true, error)) ||
        !mesh_thread_start(&liveness->thread, "mesh-liveness", own_futex, liveness, error)) {
        destroy(liveness);
        return NULL;
    }
    while (atomic_load(&liveness->phase) == STARTING)
        mesh_futex_wait(&liveness->phase, STARTING, MESH_NEVER);
    if (!liveness->start_error)
        return liveness;
    mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "set_robust_list", liveness->start_error);
    mesh_liveness_stop(liveness);
    return NULL;
}

void mesh_liveness_stop(struct mesh_liveness *liveness)
{
    atomic_store(&liveness->phase, ENDING);
    mesh_futex_wake(&liveness->phase);
    pthread_join(liveness->thread, NULL);
    destroy(liveness);
}
