#include "link/black_hole.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include "link/link.h"

enum {
    SMALL_BYTES = 1200, /* With its headers, this much fits the least MTU of IPv6. */
    RECENT_PERIODS = 3, /* A healthy link's echo lags by two periods at most. */
};

/* Returns the socket's segment size if it cannot get a large segment through, and otherwise 0. */
static uint32_t lost_by(int fd)
{
    struct tcp_info tcp;
    socklen_t size = sizeof tcp;
    int unacknowledged;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &tcp, &size) || /* It is not a TCP socket. */
        tcp.tcpi_state != TCP_ESTABLISHED || ioctl(fd, SIOCOUTQ, &unacknowledged) ||
        unacknowledged <= SMALL_BYTES || tcp.tcpi_snd_mss <= SMALL_BYTES)
        return 0;
    /* A segment that this host drops is never in flight. Nor is any while the receiver's window is
     * shut, but then the kernel backs off. */
    bool is_dropped_here = !tcp.tcpi_unacked && !tcp.tcpi_backoff;
    return tcp.tcpi_retransmits > 1 || is_dropped_here ? tcp.tcpi_snd_mss : 0;
}

static uint32_t lost_by_link(struct mesh_link *link)
{
    uint32_t bytes = lost_by(link->control.fd);
    pthread_mutex_lock(&link->lifecycle); /* This keeps the lanes' descriptors open. */
    for (unsigned i = 0; !bytes && !link->is_closed && i < link->lane_count; i++)
        bytes = lost_by(link->lanes[i]->fd);
    pthread_mutex_unlock(&link->lifecycle);
    return bytes;
}

static void note(struct mesh_black_hole *hole, uint32_t segment_bytes, uint64_t now)
{
    if (segment_bytes) {
        atomic_store(&hole->segment_bytes, segment_bytes);
        hole->found_at = now;
    }
}

void mesh_black_hole_check(struct mesh_link *link, uint64_t now)
{
    struct mesh_black_hole *hole = &link->black_hole;
    uint64_t recently = now - RECENT_PERIODS * link->heartbeat_period;
    if (hole->found_at < recently)
        atomic_store(&hole->segment_bytes, 0);

    bool is_stalled = false, is_asked = hole->is_asked;
    hole->is_asked = false;
    for (unsigned i = 0; i < link->lane_count; i++)
        is_stalled |= link->lanes[i]->stalled_since && link->lanes[i]->stalled_since < now;
    bool is_unheard = link->clocks.own_heard < recently;
    bool hears = link->heard_at > hole->checked_at; /* Otherwise small frames are lost too. */
    hole->checked_at = now;
    if (!hears || !(is_stalled || is_asked || is_unheard))
        return; /* So a healthy link costs no system call. */
    struct mesh_loss_report report = {lost_by_link(link), is_stalled};
    note(hole, report.segment_bytes, now);
    if (report.segment_bytes || report.wants_answer)
        mesh_control_send(&link->control, MESH_FRAME_LOSS_REPORT, &report, sizeof report);
}

void mesh_black_hole_receive(struct mesh_link *link, struct mesh_loss_report report)
{
    note(&link->black_hole, report.segment_bytes, mesh_now());
    link->black_hole.is_asked |= report.wants_answer != 0;
}

void mesh_black_hole_explain(struct mesh_link *link, char *reason, size_t size)
{
    uint32_t bytes = atomic_load(&link->black_hole.segment_bytes);
    if (!bytes)
        return;
    char symptom[200]; /* It is the reason without its advice. */
    snprintf(symptom, sizeof symptom, "%.*s", (int)strcspn(reason, ";"), reason);
    snprintf(reason, size,
             "the path drops large frames, as TCP segments of %u bytes were lost while heartbeats "
             "arrived, and then %s; lower the MTU of both hosts to that of the path, or set "
             "net.ipv4.tcp_mtu_probing=1 on both",
             bytes, symptom);
}
