/* The only place where the data plane sends to or receives from a stream socket. Both the control
 * socket (link/control.c) and the lanes of the tcp transport (transports/tcp/tcp.c) go through
 * these two functions.
 *
 * The bytes are not encrypted. TLS would go here: each of the two callers would keep a session
 * beside its descriptor and pass that in. The control socket's session would need a lock, since
 * any thread sends while another receives. With kernel TLS, the receive would only have to
 * handle the records that are not data. In either case the control socket needs it as much as the
 * lanes do, since it carries the active messages and the packed rkeys of every transport. */
#pragma once

#include <errno.h>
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
