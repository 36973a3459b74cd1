#include "core/deliveries.h"

#include <stdlib.h>
#include <string.h>

#include "core/transfer.h"

enum { MAX_NAMED_LOSSES = 64 };

void mr_deliveries_init(struct mr_deliveries *deliveries)
{
    pthread_mutex_init(&deliveries->lock, NULL);
    mr_list_init(&deliveries->losses);
}

void mr_deliveries_free(struct mr_deliveries *deliveries)
{
    MR_LIST_EACH (struct mr_loss, loss, &deliveries->losses, node)
        free(loss);
}

void mr_deliveries_begin_closing(struct mr_deliveries *deliveries)
{
    pthread_mutex_lock(&deliveries->lock);
    deliveries->is_closing = true;
    pthread_mutex_unlock(&deliveries->lock);
}

/* These two need the lock. */
static struct mr_loss *find_loss(struct mr_deliveries *deliveries, const char *alias)
{
    MR_LIST_EACH (struct mr_loss, loss, &deliveries->losses, node)
        if (!strcmp(loss->alias, alias))
            return loss;
    return NULL;
}

static struct mr_loss *loss_of(struct mr_deliveries *deliveries, const char *alias)
{
    struct mr_loss *known = find_loss(deliveries, alias);
    if (known)
        return known;
    MR_LIST_EACH (struct mr_loss, loss, &deliveries->losses, node) {
        if (!loss->count && deliveries->loss_count >= MAX_NAMED_LOSSES) {
            mr_list_remove(&loss->node);
            deliveries->loss_count--;
            free(loss);
        }
    }
    if (*alias && deliveries->loss_count >= MAX_NAMED_LOSSES)
        return loss_of(deliveries, "");
    struct mr_loss *loss = mr_alloc_zeroed(sizeof *loss + strlen(alias) + 1);
    strcpy(loss->alias, alias);
    mr_list_append(&deliveries->losses, &loss->node);
    deliveries->loss_count++;
    return loss;
}

void mr_deliveries_begin(struct mr_deliveries *deliveries, struct mr_transfer *transfer)
{
    transfer->serial = atomic_fetch_add(&deliveries->begun, 1);
}

void mr_deliveries_end(struct mr_deliveries *deliveries, struct mr_transfer *transfer)
{
    if (transfer->error && transfer->error->status != MR_CANCELLED && transfer->recipient) {
        pthread_mutex_lock(&deliveries->lock);
        struct mr_loss *loss = loss_of(deliveries, transfer->recipient);
        transfer->is_loss = true;
        loss->count++;
        loss->excused += transfer->serial < loss->known_since && !deliveries->is_closing;
        loss->latest = *transfer->error;
        pthread_mutex_unlock(&deliveries->lock);
    }
    atomic_fetch_add(transfer->error ? &deliveries->failed : &deliveries->succeeded, 1);
}

void mr_deliveries_acknowledge(struct mr_deliveries *deliveries, struct mr_transfer *transfer)
{
    pthread_mutex_lock(&deliveries->lock);
    struct mr_loss *loss = find_loss(deliveries, transfer->recipient);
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
