#include "engine/join.h"

#include "engine/submit.h"
#include "link/peer.h"

static const struct mesh_error cancelled = {
    MESH_CANCELLED, "the join was cancelled; some of its parts' bytes may have moved"};
static const struct mesh_error timed_out = {
    MESH_TIMED_OUT,
    "the join was cancelled at its timeout; some of its parts' bytes may have moved"};

bool mesh_join_init(struct mesh_transfer *transfer, size_t entries)
{
    struct mesh_join *join = calloc(1, sizeof *join + entries * sizeof *join->entries);
    if (join) {
        join->transfer = transfer;
        join->failed = MESH_NO_PART;
    }
    return (transfer->join = join);
}

static bool is_cancellation(const struct mesh_error *error)
{
    return error->status == MESH_CANCELLED || error == &timed_out;
}

/* Keeps the first error. One that only says that something was cancelled gives way to a cause. */
static void note_error(struct mesh_join *join, const struct mesh_error *error, size_t part)
{
    struct mesh_transfer *transfer = join->transfer;
    if (!transfer->error)
        transfer->error = mesh_alloc_copy(error, sizeof *error);
    else if (join->is_only_cancelled && !is_cancellation(error))
        *transfer->error = *error;
    else
        return;
    join->failed = part;
    join->is_only_cancelled = is_cancellation(error);
}

static void note_outcome(struct mesh_join_entry *entry, const struct mesh_error *error)
{
    struct mesh_join *join = entry->part.join;
    if (!error)
        return;
    if (entry->recipient)
        join->transfer->recipient = entry->recipient->alias;
    note_error(join, error, entry->recipient ? MESH_NO_PART : (size_t)(entry - join->entries));
}

void mesh_join_add_part(struct mesh_transfer *transfer, struct mesh_transfer *part)
{
    struct mesh_join *join = transfer->join;
    struct mesh_join_entry *entry = &join->entries[join->part_count++];
    entry->part.join = join;
    if (!part)
        return;
    transfer->submitted_at = MESH_MIN(transfer->submitted_at, part->submitted_at);
    if (mesh_transfer_is_done(part)) {
        note_outcome(entry, part->error);
    } else {
        atomic_fetch_add(&part->refs, 1);
        entry->part.transfer = part;
    }
}

void mesh_join_add_notification(struct mesh_transfer *transfer, struct mesh_peer *recipient,
                                struct mesh_transfer *notification)
{
    struct mesh_join *join = transfer->join;
    join->entries[join->part_count + join->notification_count++] = (struct mesh_join_entry){
        {.join = join, .transfer = notification}, mesh_peer_ref(recipient)};
    /* A shutdown waits for the join, and reports its failure as one loss. */
    transfer->is_delivery = true;
    if (!transfer->recipient)
        transfer->recipient = recipient->alias;
}

/* The static functions from here on need the lock. */

static void watch(struct mesh_part *part)
{
    struct mesh_context *context = part->join->transfer->context;
    part->join->pending++;
    mesh_join_queue_watch(&context->join_queue, part);
    if (!mesh_transfer_watch_for_join(part->transfer))
        mesh_join_queue_post(context, part->transfer);
}

static void drop(struct mesh_part *part)
{
    if (part->transfer)
        mesh_transfer_unref(part->transfer);
    part->transfer = NULL;
}

static bool cancel(struct mesh_join *join);

static void cancel_parts(struct mesh_join *join)
{
    for (size_t i = 0; i < join->part_count; i++) {
        struct mesh_transfer *part = join->entries[i].part.transfer;
        if (!part || mesh_transfer_is_done(part))
            continue;
        if (part->peer)
            mesh_transfer_cancel(part);
        else if (part->join)
            cancel(part->join);
        else if (!atomic_exchange(&part->is_unwanted, true))
            mesh_events_post(&part->context->events, MESH_EVENT_UNWANTED, (uintptr_t)part, 0, NULL,
                             0);
    }
}

static bool cancel(struct mesh_join *join)
{
    if (mesh_transfer_is_done(join->transfer))
        return false;
    bool in_time = !join->transfer->error && !join->is_notifying;
    if (in_time)
        cancel_parts(join);
    for (size_t i = 0; join->is_notifying && i < join->notification_count; i++) {
        struct mesh_transfer *notification = join->entries[join->part_count + i].part.transfer;
        in_time |= notification && mesh_transfer_cancel(notification);
    }
    if (in_time)
        note_error(join, &cancelled, MESH_NO_PART);
    return in_time;
}

static void never_blocks(struct mesh_caller *caller)
{
    (void)caller;
}

static void send_notifications(struct mesh_join *join)
{
    join->is_notifying = true;
    for (size_t i = 0; i < join->notification_count; i++) {
        struct mesh_join_entry *entry = &join->entries[join->part_count + i];
        struct mesh_error error;
        entry->part.transfer->deadline = join->transfer->deadline;
        if (mesh_transfer_start(entry->part.transfer, entry->recipient,
                                &(struct mesh_caller){never_blocks}, &error)) {
            watch(&entry->part);
        } else {
            note_outcome(entry, &error);
            drop(&entry->part);
        }
    }
}

static void try_finish(struct mesh_join *join)
{
    struct mesh_transfer *transfer = join->transfer;
    if (!join->pending && !transfer->error && !join->is_notifying)
        send_notifications(join);
    if (join->pending)
        return;
    /* Finishing uses a recipient's alias, and may drop the last other reference. */
    atomic_fetch_add(&transfer->refs, 1);
    mesh_transfer_finish(transfer);
    for (size_t i = 0; i < join->notification_count; i++) {
        drop(&join->entries[join->part_count + i].part);
        mesh_peer_unref(join->entries[join->part_count + i].recipient);
    }
    mesh_transfer_unref(transfer);
}

static void advance(struct mesh_context *context)
{
    for (struct mesh_part *part; (part = mesh_join_queue_take(&context->join_queue));) {
        struct mesh_join *join = part->join;
        bool had_failed = join->transfer->error;
        note_outcome(MESH_OWNER(part, struct mesh_join_entry, part), part->transfer->error);
        drop(part);
        if (join->transfer->error && !had_failed)
            cancel_parts(join);
        join->pending--;
        try_finish(join);
    }
}

/* The lock is taken and dropped with no news left over, so that a caller's own action shows in the
 * join by the time its call returns. */
static void lock(struct mesh_context *context)
{
    pthread_mutex_lock(&context->join_lock);
    advance(context);
}

static void unlock(struct mesh_context *context)
{
    advance(context);
    pthread_mutex_unlock(&context->join_lock);
}

void mesh_joins_advance(struct mesh_context *context)
{
    pthread_mutex_lock(&context->join_lock);
    unlock(context);
}

void mesh_join_start(struct mesh_transfer *transfer)
{
    struct mesh_join *join = transfer->join;
    struct mesh_context *context = transfer->context;
    lock(context);
    if (transfer->is_delivery)
        mesh_deliveries_begin(&context->deliveries, transfer);
    if (transfer->deadline != MESH_NEVER)
        mesh_deadlines_add(context, transfer, transfer->deadline);
    for (size_t i = 0; i < join->part_count; i++)
        if (join->entries[i].part.transfer)
            watch(&join->entries[i].part);
    if (transfer->error)
        cancel_parts(join);
    try_finish(join);
    unlock(context);
}

bool mesh_join_cancel(struct mesh_transfer *transfer)
{
    lock(transfer->context);
    bool in_time = cancel(transfer->join);
    unlock(transfer->context);
    return in_time;
}

void mesh_join_expire(struct mesh_transfer *transfer)
{
    struct mesh_join *join = transfer->join;
    lock(transfer->context);
    /* The notifications have the same deadline, and time out by themselves. */
    if (!transfer->error && !join->is_notifying) {
        note_error(join, &timed_out, MESH_NO_PART);
        cancel_parts(join);
    }
    unlock(transfer->context);
}

bool mesh_join_has_parts_left(struct mesh_transfer *transfer)
{
    lock(transfer->context);
    bool has_any = transfer->join->pending && !transfer->join->is_notifying;
    unlock(transfer->context);
    return has_any;
}
