#include "engine/wait.h"

#include "engine/frames.h"
#include "link/context.h"
#include "link/link.h"
#include "link/peer.h"
#include "progress/spin.h"

/* A caller that starts to wait later than this after submitting was doing other work, and will do
 * so again. It does not keep the lanes. */
#define PROMPT_CALLER (50 * MESH_MICROSECOND)
/* How long a small transfer may keep the GIL. Getting the GIL back can cost milliseconds. */
#define BRIEF_WAIT (25 * MESH_MICROSECOND)

#define BRIEF_BYTES (32 * MESH_KIB)

/* A message may take for ever, which says nothing about the next transfer. So a thread has one
 * record of spins for each. */
static _Thread_local struct mesh_spin lane_spin, frame_spin;
/* The calls that this thread has made since it last paused for more than PROMPT_CALLER. */
static _Thread_local struct {
    uint64_t began_at, ended_at;
} burst;

/* One call of mesh_transfer_wait. */
struct wait {
    struct mesh_transfer *transfer;
    struct mesh_caller *caller;
    uint64_t start, now, deadline;
    bool is_small, polls_busily;

    struct mesh_spin *spin; /* null if the thread may not poll without progress */
    uint64_t spin_time, moved_at;
    const atomic_uint *sleepers; /* on the transfer's queue, or null */
};

void mesh_caller_note_call(uint64_t began_at, uint64_t ended_at)
{
    if (began_at - burst.ended_at > PROMPT_CALLER)
        burst.began_at = began_at;
    burst.ended_at = ended_at;
}

/* A transfer that was done as it started has no context. */
static struct mesh_context *context_of(struct mesh_transfer *transfer)
{
    return transfer->peer ? transfer->peer->context : transfer->context;
}

/* Returns a reference to the link that carries the transfer, or null. */
static struct mesh_link *link_of(struct mesh_transfer *transfer, int *queue)
{
    struct mesh_peer *peer = transfer->peer;
    *queue = MESH_NO_QUEUE;
    if (!peer)
        return NULL;
    pthread_mutex_lock(&peer->lock);
    *queue = transfer->queue;
    struct mesh_link *link = peer->link ? mesh_link_ref(peer->link) : NULL;
    pthread_mutex_unlock(&peer->lock);
    return link;
}

/* Whether other threads sleep on the same lanes. A progress thread then drives those for all of
 * them, and a caller that took the lanes for itself would only get in its way. */
static bool is_crowded(const struct wait *wait)
{
    return wait->sleepers && atomic_load_explicit(wait->sleepers, memory_order_relaxed) &&
           (!wait->is_small || wait->now - wait->start > BRIEF_WAIT);
}

static void begin_spin(struct wait *wait, struct mesh_spin *spin)
{
    if (wait->polls_busily)
        *spin = (struct mesh_spin){0};
    wait->spin_time = wait->polls_busily ? MESH_NEVER
                      : spin->misses     ? MESH_SPIN_TIME_AFTER_MISS
                      : wait->is_small   ? MESH_SPIN_TIME
                                         : MESH_SPIN_TIME_BULK;
    wait->spin = !is_crowded(wait) && mesh_spin_begin(spin) ? spin : NULL;
    wait->moved_at = wait->now;
}

/* Call this after each poll. It ends the spin if it returns false. */
static bool polls_again(struct wait *wait, bool moved, bool is_over)
{
    if (!is_over) {
        wait->now = mesh_now();
        wait->moved_at = moved ? wait->now : wait->moved_at;
        is_over = wait->now >= wait->deadline;
    }
    if (is_over || (!moved && (!wait->spin || wait->now - wait->moved_at > wait->spin_time ||
                               is_crowded(wait)))) {
        if (wait->spin)
            mesh_spin_end(wait->spin, is_over);
        return false;
    }
    if (wait->now - wait->start > BRIEF_WAIT)
        wait->caller->will_block(wait->caller);
    if (!moved)
        mesh_spin_pause();
    return true;
}

/* Drives the lanes until the transfer's bytes have moved. */
static void drive_lanes(struct wait *wait, struct mesh_link *link, int queue)
{
    begin_spin(wait, &lane_spin);
    bool moved;
    do {
        moved = false;
        for (unsigned i = 0; i < link->lane_count; i++) {
            struct mesh_lane *lane = link->lanes[i];
            if (lane->by_caller && mesh_lane_serves(lane, queue))
                moved |= mesh_lane_drive(lane, wait->spin);
        }
    } while (polls_again(wait, moved, wait->transfer->queue == MESH_NO_QUEUE));
}

static void hand_back(struct mesh_link *link, int queue)
{
    for (unsigned i = 0; i < link->lane_count; i++)
        if (mesh_lane_serves(link->lanes[i], queue))
            mesh_lane_hand_back(link->lanes[i]);
}

/* Whether the caller is likely to make its next call at once. Many small transfers take longer to
 * submit and to wait for than PROMPT_CALLER, so for them only a pause counts. */
static bool is_prompt(const struct wait *wait)
{
    return wait->is_small ? wait->transfer->submitted_at >= burst.began_at
                          : wait->start - wait->transfer->started_at <= PROMPT_CALLER;
}

static void keep_or_hand_back(const struct wait *wait, struct mesh_link *link, int queue)
{
    if (!is_prompt(wait) || atomic_load(&link->peer->unattended)) {
        hand_back(link, queue);
        return;
    }
    for (unsigned i = 0; i < link->lane_count; i++)
        if (mesh_lane_serves(link->lanes[i], queue))
            mesh_lane_note_prompt_wait(link->lanes[i]);
}

/* Polls for the active message, the ack or the answer about a lease that ends the transfer. If it
 * comes on another link, the monitor thread delivers it, and polling saves one wake-up of two. */
static void poll_frames(struct wait *wait, struct mesh_link *link)
{
    begin_spin(wait, &frame_spin);
    if (!wait->spin)
        return;
    bool is_borrowed = mesh_control_borrow(&link->control);
    enum mesh_frames_outcome outcome;
    do {
        outcome = is_borrowed ? mesh_frames_poll(link) : MESH_FRAMES_NONE;
        if (outcome == MESH_FRAMES_LEFT) {
            mesh_control_hand_back(&link->control);
            mesh_control_end_dialogue(&link->control);
            mesh_control_report_again(&link->control);
            is_borrowed = false;
        }
    } while (
        polls_again(wait, outcome == MESH_FRAMES_HANDLED, mesh_transfer_is_done(wait->transfer)));
    if (is_borrowed)
        mesh_control_hand_back(&link->control);
}

/* Sets `flag`, or returns false if the transfer is done. While any transfer with a peer has such a
 * flag, no caller keeps that peer's lanes between calls. */
static bool rely_on_others(struct mesh_transfer *transfer, uint32_t flag)
{
    if (!transfer->peer)
        return !(atomic_fetch_or(&transfer->state, flag) & MESH_TRANSFER_DONE);
    atomic_fetch_add(&transfer->peer->unattended, 1);
    uint32_t before = atomic_fetch_or(&transfer->state, flag);
    if (before)
        atomic_fetch_sub(&transfer->peer->unattended, 1);
    if (before & MESH_TRANSFER_DONE)
        return false;
    mesh_transfer_leave_unattended(transfer);
    return true;
}

void mesh_transfer_wait(struct mesh_transfer *transfer, uint64_t timeout,
                        struct mesh_caller *caller)
{
    if (mesh_transfer_is_done(transfer))
        return;
    struct mesh_context *context = context_of(transfer);
    uint64_t start = mesh_now();
    struct wait wait = {transfer,
                        caller,
                        start,
                        start,
                        start + timeout,
                        .is_small = transfer->plan.bytes <= BRIEF_BYTES,
                        .polls_busily = context->polls_busily};
    mesh_caller_note_call(start, start);
    if (!wait.is_small)
        caller->will_block(caller);
    int queue;
    struct mesh_link *link = link_of(transfer, &queue);
    atomic_uint *sleepers = link && queue != MESH_NO_QUEUE ? &link->peer->sleepers[queue] : NULL;
    if ((wait.sleepers = sleepers)) {
        drive_lanes(&wait, link, queue);
        keep_or_hand_back(&wait, link, queue);
    }
    if (transfer->is_receive)
        link = mesh_dialogue_link(&context->dialogue);
    if (link && !mesh_transfer_is_done(transfer) && transfer->queue == MESH_NO_QUEUE)
        poll_frames(&wait, link);
    if (link)
        mesh_link_unref(link);
    burst.ended_at = wait.now;
    if (mesh_transfer_is_done(transfer) || wait.now >= wait.deadline)
        return;
    caller->will_block(caller);
    if (!rely_on_others(transfer, MESH_TRANSFER_SLEPT_ON))
        return;
    uint32_t state = atomic_load(&transfer->state);
    if (state & MESH_TRANSFER_DONE)
        return;
    if (sleepers)
        atomic_fetch_add(sleepers, 1);
    mesh_futex_wait(&transfer->state, state, wait.deadline);
    if (sleepers)
        atomic_fetch_sub(sleepers, 1);
}

void mesh_transfer_leave_lanes(struct mesh_transfer *transfer)
{
    int queue;
    struct mesh_link *link = transfer->queue == MESH_NO_QUEUE ? NULL : link_of(transfer, &queue);
    if (link && queue != MESH_NO_QUEUE)
        hand_back(link, queue);
    if (link)
        mesh_link_unref(link);
}

void mesh_transfer_leave_unattended(struct mesh_transfer *transfer)
{
    if (mesh_transfer_is_done(transfer))
        return;
    mesh_transfer_leave_lanes(transfer);
    mesh_dialogue_end(&context_of(transfer)->dialogue);
}

bool mesh_transfer_watch(struct mesh_transfer *transfer)
{
    return !mesh_transfer_is_done(transfer) && rely_on_others(transfer, MESH_TRANSFER_WATCHED);
}

bool mesh_transfer_watch_for_join(struct mesh_transfer *transfer)
{
    return rely_on_others(transfer, MESH_TRANSFER_JOINED);
}
