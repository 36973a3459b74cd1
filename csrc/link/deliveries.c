#include "link/deliveries.h"

#include <stdlib.h>
#include <string.h>

#include "link/transfer.h"

enum { MAX_NAMED_LOSSES = 64 };

void mesh_deliveries_init(struct mesh_deliveries *deliveries)
{
    pthread_mutex_init(&deliveries->lock, NULL);
    mesh_list_init(&deliveries->losses);
}

void mesh_deliveries_begin_closing(struct mesh_deliveries *deliveries)
{
    pthread_mutex_lock(&deliveries->lock);
    deliveries->is_closing = true;
    pthread_mutex_unlock(&deliveries->lock);
}

/* These two need the lock. */
static struct mesh_loss *find_loss(struct mesh_deliveries *deliveries, const char *alias)
{
    MESH_LIST_EACH(struct mesh_loss, loss, &deliveries->losses, node)
    if (!strcmp(loss->alias, alias))
        return loss;
    return NULL;
}

static struct mesh_loss *loss_of(struct mesh_deliveries *deliveries, const char *alias)
{
    struct mesh_loss *known = find_loss(deliveries, alias);
    if (known)
        return known;
    MESH_LIST_EACH(struct mesh_loss, loss, &deliveries->losses, node)
    {
        if (!loss->count && deliveries->loss_count >= MAX_NAMED_LOSSES) {
            mesh_list_remove(&loss->node);
            deliveries->loss_count--;
            free(loss);
        }
    }
    if (*alias && deliveries->loss_count >= MAX_NAMED_LOSSES)
        return loss_of(deliveries, "");
    struct mesh_loss *loss = mesh_alloc_zeroed(sizeof *loss + strlen(alias) + 1);
    strcpy(loss->alias, alias);
    mesh_list_append(&deliveries->losses, &loss->node);
    deliveries->loss_count++;
    return loss;
}

void mesh_deliveries_begin(struct mesh_deliveries *deliveries, struct mesh_transfer *transfer)
{
    transfer->serial = atomic_fetch_add(&deliveries->begun, 1);
}

void mesh_deliveries_end(struct mesh_deliveries *deliveries, struct mesh_transfer *transfer)
{
    if (transfer->error && transfer->error->status != MESH_CANCELLED && transfer->recipient) {
        pthread_mutex_lock(&deliveries->lock);
        struct mesh_loss *loss = loss_of(deliveries, transfer->recipient);
        transfer->is_loss = true;
        loss->count++;
        loss->excused += transfer->serial < loss->known_since && !deliveries->is_closing;
        loss->latest = *transfer->error;
        pthread_mutex_unlock(&deliveries->lock);
    }
    atomic_fetch_add(transfer->error ? &deliveries->failed : &deliveries->succeeded, 1);
}

void mesh_deliveries_acknowledge(struct mesh_deliveries *deliveries, struct mesh_transfer *transfer)
{
    pthread_mutex_lock(&deliveries->lock);
    struct mesh_loss *loss = find_loss(deliveries, transfer->recipient);
    loss = loss ? loss : find_loss(deliveries, "");
    transfer->is_loss = false;
    if (loss && loss->count && !deliveries->is_closing) {
        loss->count--;
        if (*loss->alias) {
            loss->excused = loss->count;
            loss->known_since = atomic_load(&deliveries->begun);
        }
    }
    pthread_mutex_unlock(&deliveries->lock);
}
