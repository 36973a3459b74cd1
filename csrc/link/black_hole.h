/* Detects a path that drops large frames and passes small ones, as one with too low an MTU does
 * when its ICMP errors are filtered. Heartbeats then flow while transfers stall.
 *
 * Only the kernel of the sender can see it, and the end that waits is often the receiver. So an end
 * with a stalled lane asks the other to look too, and both remember what either has found. A
 * finding fails nothing, and only explains a failure that follows. */
#pragma once

#include "base/system.h"

struct mesh_link;

struct mesh_loss_report {
    uint32_t segment_bytes; /* the size of the sender's segments if they are being lost, or 0 */
    uint32_t wants_answer;
};

/* Part of a link. Only the monitor thread writes to this. */
struct mesh_black_hole {
    _Atomic uint32_t segment_bytes; /* 0 unless there is a recent finding */
    uint64_t found_at, checked_at;
    bool is_asked;
};

/* The monitor thread calls these two, the first at each heartbeat. */
void mesh_black_hole_check(struct mesh_link *link, uint64_t now);
void mesh_black_hole_receive(struct mesh_link *link, struct mesh_loss_report report);

/* If there is a finding, rewrites the reason for which the link fails. Any thread may call this. */
void mesh_black_hole_explain(struct mesh_link *link, char *reason, size_t size);
