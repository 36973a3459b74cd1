/* A dialogue is a quick exchange of active messages with one peer, in which this agent has answered
 * each of the last MESH_DIALOGUE_ANSWERS within moments. The next answer is then likely too, so the
 * control socket saves the work between the two:
 *
 * - A socket holds the ack back, and sends it in one packet with the answer, as TCP itself does.
 * - It stays disarmed between waits, so that no frame wakes the monitor thread.
 *
 * The monitor thread ends a dialogue that has paused, so a wrong guess delays an ack or a frame by
 * at most two periods. An agent has one dialogue at a time, on the link of its latest active
 * message. That is also the link that a thread polls while it waits for one. */
#pragma once

#include "base/system.h"

struct mesh_link;

struct mesh_dialogue {
    pthread_mutex_t lock;             /* guards changes of `link`, and taking a reference to it */
    _Atomic(struct mesh_link *) link; /* not a reference; it is cleared when that link closes */
    _Atomic uint64_t arrived_at;      /* when its last message came, or 0 once that is answered */
    atomic_bool is_watched;           /* The monitor thread checks for a pause. */
    atomic_bool has_answered;         /* since the last of those checks */
    uint64_t checks_at;               /* Only the monitor thread may use this. */
};

/* Any thread may call these five, with or without a peer's lock. */
void mesh_dialogue_note_arrival(struct mesh_link *link);
void mesh_dialogue_note_sending(struct mesh_link *link);
/* Returns a reference to the link of the latest active message, or null. */
struct mesh_link *mesh_dialogue_link(struct mesh_dialogue *dialogue);
/* Call this when a message or an ack is wanted, and nobody is going to poll for it. */
void mesh_dialogue_end(struct mesh_dialogue *dialogue);
/* The link must have failed. */
void mesh_dialogue_forget(struct mesh_link *link);

/* The monitor thread calls this. It returns the time of the next call that is needed. */
uint64_t mesh_dialogue_check(struct mesh_dialogue *dialogue, uint64_t now);
