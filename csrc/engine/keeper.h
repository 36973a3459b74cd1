/* The keeper thread keeps an agent's lease on its alias while Python cannot run.
 *
 * It sleeps until a control-plane heartbeat is overdue or the watch has dropped. It then probes
 * Python on every tick. If a probe goes unanswered, it starts a process that speaks to the control
 * plane in Python's place, and sends that process a byte on every tick. It ends the process once
 * Python has a watch again and its heartbeats are on time. Any thread may call these functions. */
#pragma once

#include "base/system.h"

struct mesh_keeper;

/* The process runs `python -I -S script` in the present environment, and reads `input` and then the
 * ticks from its standard input. The strings are copied. */
struct mesh_keeper *mesh_keeper_start(const char *python, const char *script, const char *input,
                                      uint64_t due_at, struct mesh_error *error);
/* Makes the thread end itself and the process, and does not wait for that. */
void mesh_keeper_stop(struct mesh_keeper *keeper);
void mesh_keeper_free(struct mesh_keeper *keeper);

void mesh_keeper_expect_heartbeat(struct mesh_keeper *keeper, uint64_t due_at);
/* `socket` is that of a new watch, or -1 if there is no watch. The caller goes on owning it. */
void mesh_keeper_set_watch(struct mesh_keeper *keeper, int socket);

/* This descriptor is readable while a probe waits for its answer. */
int mesh_keeper_probe(const struct mesh_keeper *keeper);
/* Returns why the process could not run since the last answer, as an errno, or 0. */
int mesh_keeper_answer(struct mesh_keeper *keeper);
