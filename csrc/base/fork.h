/* Keeps a forked child away from its parent's descriptors.
 *
 * An inherited socket would hide the parent's death from its peers, and an inherited verbs
 * descriptor would keep its queue pairs alive. So in a child every owned descriptor is replaced by
 * /dev/null, and objects made before the fork are left untouched: their locks may be held. */
#pragma once

/* Grows by one in each child. An object that noted another value belongs to an ancestor. */
extern unsigned mesh_fork_depth;

int mesh_fd_own(int fd); /* returns `fd`; ignores -1 and keeps errno */
void mesh_fd_disown(int fd);
void mesh_fd_close(int *fd); /* ignores -1, and leaves -1 */
