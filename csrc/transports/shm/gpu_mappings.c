#include "transports/shm/gpu_mappings.h"

#include <stdlib.h>
#include <sys/socket.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mesh_list queue = {&queue, &queue};
static bool is_closing;

void mesh_shm_hang_up(struct mesh_shm_link *link)
{
    if (atomic_fetch_sub(&link->doorbell_users, 1) != 1)
        return;
    if (link->client_doorbell >= 0)
        shutdown(link->client_doorbell, SHUT_WR);
    mesh_fd_close(&link->client_doorbell);
}

static void unmap(unsigned gpu, cu_pointer base)
{
    /* If the push fails, the mapping has died with its context. */
    if (base && mesh_gpu_push(gpu, NULL)) {
        mesh_cuda.cuIpcCloseMemHandle(base);
        mesh_cuda_pop();
    }
}

static void unmap_all(struct mesh_shm_mappings *mappings)
{
    for (unsigned gpu = 1; gpu < MESH_MAX_GPUS; gpu++)
        unmap(gpu, mappings->bases[gpu]);
    atomic_fetch_sub(&mappings->link->guard->mappings, 1);
    mesh_shm_hang_up(mappings->link);
}

/* Returns null if none is left, and the thread must then end. */
static struct mesh_shm_mappings *take_next(void)
{
    struct mesh_shm_mappings *next = NULL;
    pthread_mutex_lock(&lock);
    if ((is_closing = !mesh_list_is_empty(&queue))) {
        next = MESH_OWNER(queue.next, struct mesh_shm_mappings, node);
        mesh_list_remove(&next->node);
    }
    pthread_mutex_unlock(&lock);
    return next;
}

static void *close_queued(void *unused)
{
    for (struct mesh_shm_mappings *mappings; (mappings = take_next()); free(mappings)) {
        struct mesh_link *link = &mappings->link->link;
        unmap_all(mappings);
        pthread_mutex_lock(&link->peer->lock);
        mesh_fence_end_hold(link, &mappings->hold);
        pthread_mutex_unlock(&link->peer->lock);
        mesh_link_unref(link);
    }
    return unused;
}

static bool close_later(struct mesh_shm_mappings *mappings)
{
    pthread_t thread;
    pthread_mutex_lock(&lock);
    if (!is_closing && (is_closing = mesh_thread_start(&thread, "mesh-cuda-ipc", close_queued, NULL,
                                                       &(struct mesh_error){0})))
        pthread_detach(thread);
    bool is_queued = is_closing;
    if (is_queued)
        mesh_list_append(&queue, &mappings->node);
    pthread_mutex_unlock(&lock);
    return is_queued;
}

static void unref(struct mesh_shm_mappings *mappings)
{
    if (--mappings->refs || close_later(mappings))
        return;
    /* No thread can start, so this one has to close them. Whoever closes the link has a reference
     * to it, so ours is not the last. */
    struct mesh_link *link = &mappings->link->link;
    unmap_all(mappings);
    mesh_fence_end_hold(link, &mappings->hold);
    mesh_link_unref(link);
    free(mappings);
}

struct mesh_shm_mappings *mesh_shm_mappings_new(struct mesh_shm_link *link)
{
    struct mesh_shm_mappings *mappings = mesh_alloc_zeroed(sizeof *mappings);
    mappings->link = link;
    mappings->refs = 1;
    mesh_list_init(&mappings->node);
    mesh_link_ref(&link->link);
    atomic_fetch_add(&link->doorbell_users, 1);
    atomic_fetch_add(&link->guard->mappings, 1);
    return mappings;
}

void mesh_shm_mappings_open(struct mesh_shm_mappings *mappings, unsigned gpu,
                            struct cu_ipc_handle handle)
{
    pthread_mutex_t *peers_lock = &mappings->link->link.peer->lock;
    cu_pointer base = 0;
    mappings->refs++;
    pthread_mutex_unlock(peers_lock);
    /* The driver enables peer access here, and refuses if the two GPUs cannot have it. */
    if (!atomic_load(&mappings->link->guard->closed) && mesh_gpu_push(gpu, NULL)) {
        if (mesh_cuda.cuIpcOpenMemHandle_v2(&base, handle, MESH_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
            base = 0;
        mesh_cuda_pop();
    }
    pthread_mutex_lock(peers_lock);
    if (!(mappings->tried >> gpu & 1)) {
        mappings->tried |= 1u << gpu;
        mappings->bases[gpu] = base;
    } else if (base) {
        /* Another thread was quicker, and the driver has counted both. */
        pthread_mutex_unlock(peers_lock);
        unmap(gpu, base);
        pthread_mutex_lock(peers_lock);
    }
    unref(mappings);
}

void mesh_shm_mappings_drop(struct mesh_shm_mappings *mappings)
{
    mesh_fence_hold(&mappings->link->link, &mappings->hold);
    unref(mappings);
}
