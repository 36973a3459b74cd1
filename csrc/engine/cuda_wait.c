#include "engine/cuda_wait.h"

#include <stdlib.h>
#include <unistd.h>

#include "link/peer.h"

/* We poll because a driver callback never comes after a failed kernel. */
enum { POLL_MICROSECONDS = 20 };

struct waiter {
    struct mesh_list node;
    struct mesh_transfer *transfer; /* a reference */
    struct mesh_cuda_event *cuda_events;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mesh_list arrivals = {&arrivals, &arrivals};
static bool is_polling;

static void release(struct waiter *waiter, const struct mesh_error *error)
{
    struct mesh_transfer *transfer = waiter->transfer;
    struct mesh_peer *peer = transfer->peer;
    pthread_mutex_lock(&peer->lock);
    bool is_waiting = !mesh_transfer_is_done(transfer);
    if (is_waiting && error) {
        mesh_transfer_abort(transfer, error);
    } else if (is_waiting) {
        mesh_list_remove(&transfer->node);
        mesh_peer_park(peer, transfer);
    }
    pthread_mutex_unlock(&peer->lock);
    if (is_waiting)
        mesh_peer_resume(peer);
    mesh_list_remove(&waiter->node);
    mesh_cuda_event_free(waiter->cuda_events);
    mesh_transfer_unref(transfer);
    free(waiter);
}

/* Returns false if no waiter is left, and the thread must then end. */
static bool take_arrivals(struct mesh_list *waiters)
{
    pthread_mutex_lock(&lock);
    MESH_LIST_EACH(struct waiter, waiter, &arrivals, node)
    {
        mesh_list_remove(&waiter->node);
        mesh_list_append(waiters, &waiter->node);
    }
    bool has_any = is_polling = !mesh_list_is_empty(waiters);
    pthread_mutex_unlock(&lock);
    return has_any;
}

static void *poll_events(void *unused)
{
    struct mesh_list waiters;
    struct mesh_error error;
    mesh_list_init(&waiters);
    while (take_arrivals(&waiters)) {
        MESH_LIST_EACH(struct waiter, waiter, &waiters, node)
        {
            if (!mesh_cuda_event_poll(&waiter->cuda_events, &error))
                release(waiter, &error);
            else if (!waiter->cuda_events || mesh_transfer_is_done(waiter->transfer))
                release(waiter, NULL);
        }
        usleep(POLL_MICROSECONDS);
    }
    return unused;
}

void mesh_cuda_wait_add(struct mesh_transfer *transfer, struct mesh_cuda_event *cuda_events)
{
    struct waiter *waiter = mesh_alloc_zeroed(sizeof *waiter);
    *waiter = (struct waiter){.transfer = transfer, .cuda_events = cuda_events};
    mesh_list_init(&waiter->node);
    atomic_fetch_add(&transfer->refs, 1);

    struct mesh_error error;
    pthread_t thread;
    pthread_mutex_lock(&lock);
    if (!is_polling &&
        (is_polling = mesh_thread_start(&thread, "mesh-cuda", poll_events, NULL, &error)))
        pthread_detach(thread);
    bool is_taken = is_polling;
    if (is_taken)
        mesh_list_append(&arrivals, &waiter->node);
    pthread_mutex_unlock(&lock);
    if (!is_taken)
        release(waiter, &error);
}
