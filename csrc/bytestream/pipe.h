/* Lanes that speak wire.h over any byte pipe: a TCP socket, or a ring in shared memory. */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "base/system.h"

struct mesh_pipe;

struct mesh_pipe_ops {
    /* Neither blocks. They return the bytes moved, which may be 0, or a negative errno value. */
    ssize_t (*send)(struct mesh_pipe *pipe, struct iovec *parts, unsigned count);
    ssize_t (*receive)(struct mesh_pipe *pipe, struct iovec *parts, unsigned count);
    void (*arm)(struct mesh_pipe *pipe);   /* optional; as for a lane */
    void (*close)(struct mesh_pipe *pipe); /* and frees it */
};

struct mesh_pipe {
    const struct mesh_pipe_ops *ops;
    int fd;
    bool fd_writes;
    size_t pack_below; /* smaller pieces are cheaper to copy together than to list one by one */
    size_t read_ahead; /* how far a receive may reach beyond what is known to be coming */
    size_t worth_receiving; /* of a long frame; after a smaller receive, bytes are left to gather */
};
