#include "link/heartbeat.h"

#include "link/link.h"
#include "link/outbox.h"
#include "link/peer.h"

enum {
    PERMIT_PERIODS = 8,   /* This many periods are no longer than either agent's timeout. */
    STALE_PERIODS = 3,    /* A healthy link's echo lags by two periods at most. */
    DRIFT_DIVISOR = 1000, /* NTP may slew each of the two clocks by 0.05 %. */
};

void mesh_heartbeat_start(struct mesh_link *link)
{
    atomic_store(&link->clocks.permit_end, mesh_now() + PERMIT_PERIODS * link->heartbeat_period);
    mesh_heartbeat_send(link);
}

void mesh_heartbeat_send(struct mesh_link *link)
{
    struct mesh_heartbeat heartbeat = {mesh_now(), link->clocks.echoed = link->clocks.heard};
    mesh_control_send(&link->control, MESH_FRAME_HEARTBEAT, &heartbeat, sizeof heartbeat);
}

/* Updates the estimate of the peer's clock. Each reading is too low by its time in transit, so the
 * highest one is the best, less an allowance for drift since it was taken. */
static void sample(struct mesh_clocks *clocks, uint64_t sent_at, uint64_t now)
{
    uint64_t drift = (now - clocks->sampled_at) / DRIFT_DIVISOR;
    int64_t fresh = (int64_t)(sent_at - now);
    int64_t aged = (int64_t)((uint64_t)atomic_load(&clocks->offset) - drift);
    atomic_store(&clocks->offset, clocks->sampled_at ? MESH_MAX(fresh, aged) : fresh);
    clocks->sampled_at = now;
}

void mesh_heartbeat_receive(struct mesh_link *link, struct mesh_heartbeat heartbeat)
{
    struct mesh_clocks *clocks = &link->clocks;
    sample(clocks, clocks->heard = heartbeat.sent_at, mesh_now());
    clocks->own_heard = heartbeat.echo;
    if (!clocks->is_known) {
        pthread_mutex_lock(&link->peer->lock);
        clocks->is_known = true;
        mesh_outbox_flush(link->peer);
        pthread_mutex_unlock(&link->peer->lock);
    }
    if (!clocks->echoed || clocks->heard - clocks->echoed > STALE_PERIODS * link->heartbeat_period)
        mesh_heartbeat_send(link);

    uint64_t old_end = atomic_load(&clocks->permit_end);
    uint64_t new_end = heartbeat.echo + PERMIT_PERIODS * link->heartbeat_period;
    if (new_end <= old_end)
        return;
    /* A lane reads the clock and then the permit, so one that has paused is always woken. */
    atomic_store(&clocks->permit_end, new_end);
    if (mesh_now() >= old_end)
        mesh_link_notify_lanes(link);
}
