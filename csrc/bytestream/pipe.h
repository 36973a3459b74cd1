/* A pipe is a reliable, ordered, two-way stream of bytes, such as a TCP socket or a pair of rings
 * in shared memory. client.h and server.h make a lane out of any pipe. */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "base/system.h"

struct mesh_pipe;

struct mesh_pipe_ops {
    /* These two never block. They return the bytes moved, which may be 0, or a negative errno
     * value. A send must begin with the bytes that the last one left unsent. */
    ssize_t (*send)(struct mesh_pipe *pipe, struct iovec *parts, unsigned count);
    ssize_t (*receive)(struct mesh_pipe *pipe, struct iovec *parts, unsigned count);
    void (*arm)(struct mesh_pipe *pipe);   /* optional; see mesh_lane_ops */
    void (*close)(struct mesh_pipe *pipe); /* This also frees the pipe. */
};

struct mesh_pipe {
    const struct mesh_pipe_ops *ops;
    int fd;
    bool fd_writes;
    size_t pack_below; /* Smaller pieces are cheaper to copy together than to list one by one. */
    /* how many bytes a receive may take beyond those that are known to be coming */
    size_t read_ahead;
    size_t worth_receiving; /* In a long frame, a receive of fewer bytes is followed by a pause. */
};
