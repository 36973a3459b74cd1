/* Keeps a forked child away from its parent's descriptors.
 *
 * An inherited socket would hide the parent's death from its peers, and an inherited verbs
 * descriptor would keep its queue pairs alive. So in a child every owned descriptor is replaced by
 * /dev/null, and objects made before the fork are left untouched: their locks may be held. */
#pragma once

/* Grows by one in each forked child. An object that recorded another value belongs to an ancestor
 * process. */
extern unsigned mesh_fork_depth;

/* Marks a descriptor as owned, and returns it. It ignores -1 and preserves errno. */
int mesh_fd_own(int fd);
void mesh_fd_disown(int fd);
int mesh_fd_owned_count(void);
/* Disowns and closes a descriptor, and sets it to -1. It ignores -1. */
void mesh_fd_close(int *fd);
