#include "engine/wait.h"

#include "link/link.h"
#include "link/peer.h"
#include "progress/spin.h"

/* A caller that starts to wait later than this after submitting was doing other work, and will do
 * so again. It does not keep the lanes. */
#define PROMPT_CALLER (50 * MESH_MICROSECOND)
/* How long a small transfer may keep the GIL. Getting the GIL back can cost milliseconds. */
#define BRIEF_WAIT (25 * MESH_MICROSECOND)

#define BRIEF_BYTES (32 * MESH_KIB)

static _Thread_local struct mesh_spin caller_spin;

static struct mesh_link *link_of(struct mesh_transfer *transfer, int *queue)
{
    struct mesh_peer *peer = transfer->peer;
    if (!peer)
        return NULL;
    pthread_mutex_lock(&peer->lock);
    *queue = transfer->queue;
    struct mesh_link *link =
        peer->link && *queue != MESH_NO_QUEUE ? mesh_link_ref(peer->link) : NULL;
    pthread_mutex_unlock(&peer->lock);
    return link;
}

static bool drive_once(struct mesh_link *link, int queue, bool may_borrow)
{
    bool moved = false;
    for (unsigned i = 0; i < link->lane_count; i++) {
        struct mesh_lane *lane = link->lanes[i];
        if (lane->by_caller && mesh_lane_serves(lane, queue))
            moved |= mesh_lane_drive(lane, may_borrow);
    }
    return moved;
}

static void hand_back(struct mesh_link *link, int queue)
{
    for (unsigned i = 0; i < link->lane_count; i++)
        if (mesh_lane_serves(link->lanes[i], queue))
            mesh_lane_hand_back(link->lanes[i]);
}

static void drive(struct mesh_transfer *transfer, struct mesh_link *link, int queue, uint64_t start,
                  uint64_t deadline, struct mesh_caller *caller)
{
    bool is_small = transfer->plan.bytes <= BRIEF_BYTES;
    uint64_t spin_time = caller_spin.misses ? MESH_SPIN_TIME_AFTER_MISS
                         : is_small         ? MESH_SPIN_TIME
                                            : MESH_SPIN_TIME_BULK;
    uint64_t now = start, moved_at = start;
    bool spins = mesh_spin_begin(&caller_spin), paid_off = false;
    if (!is_small)
        caller->will_block(caller);
    for (;;) {
        bool moved = drive_once(link, queue, spins);
        if (mesh_transfer_is_done(transfer)) {
            paid_off = true;
            break;
        }
        now = mesh_now();
        if (moved)
            moved_at = now;
        else if (!spins || now - moved_at > spin_time)
            break;
        else
            mesh_spin_pause();
        if (now >= deadline) {
            paid_off = true;
            break;
        }
        if (now - start > BRIEF_WAIT)
            caller->will_block(caller);
    }
    if (spins)
        mesh_spin_end(&caller_spin, paid_off);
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
    uint64_t start = mesh_now(), deadline = start + timeout;
    int queue;
    struct mesh_link *link = link_of(transfer, &queue);
    if (link) {
        drive(transfer, link, queue, start, deadline, caller);
        if (start - transfer->started_at > PROMPT_CALLER ||
            atomic_load(&transfer->peer->unattended))
            hand_back(link, queue);
        mesh_link_unref(link);
    }
    if (mesh_transfer_is_done(transfer) || mesh_now() >= deadline)
        return;
    caller->will_block(caller);
    if (!rely_on_others(transfer, MESH_TRANSFER_SLEPT_ON))
        return;
    uint32_t state = atomic_load(&transfer->state);
    if (!(state & MESH_TRANSFER_DONE))
        mesh_futex_wait(&transfer->state, state, deadline);
}

void mesh_transfer_leave_unattended(struct mesh_transfer *transfer)
{
    int queue;
    struct mesh_link *link = link_of(transfer, &queue);
    if (link) {
        hand_back(link, queue);
        mesh_link_unref(link);
    }
}

bool mesh_transfer_watch(struct mesh_transfer *transfer)
{
    return !mesh_transfer_is_done(transfer) && rely_on_others(transfer, MESH_TRANSFER_WATCHED);
}

bool mesh_transfer_watch_for_join(struct mesh_transfer *transfer)
{
    return rely_on_others(transfer, MESH_TRANSFER_JOINED);
}
