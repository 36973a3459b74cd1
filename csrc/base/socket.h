/* The only place where the data plane sends to or receives from a stream socket. The control socket
 * and the lanes of the tcp transport come here through tls/session.h. */
#pragma once

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>

/* Never blocks. Returns the bytes sent, 0 if the socket is full, or a negative errno value. */
static inline ssize_t mesh_socket_send(int fd, struct iovec *parts, unsigned count, int flags)
{
    flags |= MSG_DONTWAIT | MSG_NOSIGNAL;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t sent;
    do
        sent = count == 1 ? send(fd, parts->iov_base, parts->iov_len, flags)
                          : sendmsg(fd, &message, flags);
    while (sent < 0 && errno == EINTR);
    if (sent >= 0)
        return sent;
    return errno == EAGAIN ? 0 : -errno;
}

/* Never blocks. Returns the bytes received, 0 if none have arrived, or a negative errno value,
 * which is -ECONNRESET at the end of the stream. */
static inline ssize_t mesh_socket_receive(int fd, struct iovec *parts, unsigned count)
{
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t got;
    do
        got = count == 1 ? recv(fd, parts->iov_base, parts->iov_len, MSG_DONTWAIT)
                         : recvmsg(fd, &message, MSG_DONTWAIT);
    while (got < 0 && errno == EINTR);
    if (got >= 0)
        return got ? got : -ECONNRESET;
    return errno == EAGAIN ? 0 : -errno;
}

/* Describes the errno value of a send or a receive. Only TLS gives EBADMSG. */
static inline const char *mesh_socket_reason(int code)
{
    return code == EBADMSG ? "a TLS record failed its check; something on the path alters bytes"
                           : strerror(code);
}
