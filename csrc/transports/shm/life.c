#include "transports/shm/life.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fork.h"
#include "transports/shm/shared.h"

enum { STARTING, LIVING, ENDING };

static void *live(void *argument)
{
    struct mesh_life *life = argument;
    /* This replaces libc's list for the thread, which is safe as it takes no robust mutex. */
    life->entry.next = &life->head.list;
    life->head.list.next = &life->entry;
    life->head.futex_offset = (long)((uintptr_t)life->word - (uintptr_t)&life->entry);
    atomic_store(life->word, (uint32_t)syscall(SYS_gettid));
    if (syscall(SYS_set_robust_list, &life->head, sizeof life->head))
        life->start_error = errno;
    atomic_store(&life->phase, LIVING);
    mesh_futex_wake(&life->phase);
    while (atomic_load(&life->phase) == LIVING)
        mesh_futex_wait(&life->phase, LIVING, MESH_NEVER);
    return NULL;
}

static void destroy(struct mesh_life *life)
{
    if (life->word)
        munmap((void *)life->word, sizeof *life->word);
    mesh_fd_close(&life->fd);
    free(life);
}

struct mesh_life *mesh_life_begin(struct mesh_error *error)
{
    struct mesh_life *life = mesh_alloc_zeroed(sizeof *life);
    life->fd = mesh_shared_create("meshrdma-life", sizeof *life->word, error);
    if (life->fd < 0 ||
        !(life->word = mesh_shared_map(life->fd, 0, sizeof *life->word, true, error)) ||
        !mesh_thread_start(&life->thread, "mesh-life", live, life, error)) {
        destroy(life);
        return NULL;
    }
    while (atomic_load(&life->phase) == STARTING)
        mesh_futex_wait(&life->phase, STARTING, MESH_NEVER);
    if (!life->start_error)
        return life;
    mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "set_robust_list", life->start_error);
    mesh_life_end(life);
    return NULL;
}

void mesh_life_end(struct mesh_life *life)
{
    atomic_store(&life->phase, ENDING);
    mesh_futex_wake(&life->phase);
    pthread_join(life->thread, NULL);
    destroy(life);
}
