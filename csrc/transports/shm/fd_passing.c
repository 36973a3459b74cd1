#include "transports/shm/fd_passing.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>

#include "base/fork.h"

/* The length leaves out the padding, in which the kernel might put one descriptor more. */
#define RIGHTS_LENGTH CMSG_LEN(MESH_SHM_FDS * sizeof(int))

union rights {
    char bytes[CMSG_SPACE(MESH_SHM_FDS * sizeof(int))];
    struct cmsghdr header;
};

bool mesh_fds_send(int socket, const char *message, size_t length, const int fds[MESH_SHM_FDS],
                   struct mesh_error *error)
{
    union rights rights = {{0}};
    rights.header.cmsg_len = RIGHTS_LENGTH;
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), fds, MESH_SHM_FDS * sizeof *fds);
    struct iovec body = {(void *)message, length};
    struct msghdr parts = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = RIGHTS_LENGTH};
    if (sendmsg(socket, &parts, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0)
        return true;
    int code = errno;
    mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "sending descriptors", code);
    errno = code;
    return false;
}

bool mesh_fds_peek(int socket, int fds[MESH_SHM_FDS], struct mesh_error *error)
{
    union rights rights;
    struct iovec body = {&(char){0}, 1};
    struct msghdr parts = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = RIGHTS_LENGTH};
    if (recvmsg(socket, &parts, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC) <= 0)
        parts.msg_controllen = 0;
    struct cmsghdr *header = CMSG_FIRSTHDR(&parts);
    size_t count = 0;
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        count = (header->cmsg_len - CMSG_LEN(0)) / sizeof *fds;
        memcpy(fds, CMSG_DATA(header), count * sizeof *fds);
    }
    if (count == MESH_SHM_FDS) {
        for (size_t i = 0; i < count; i++)
            mesh_fd_own(fds[i]);
        return true;
    }
    /* The kernel does not say whether it lacked room for them, or a security module refused. */
    int spare = fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (spare < 0)
        mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "receiving descriptors", errno);
    else
        mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "the peer's descriptors did not arrive");
    mesh_fd_close(&spare);
    while (count--)
        mesh_fd_close(&fds[count]);
    return false;
}

pid_t mesh_fds_sender(int socket)
{
    struct ucred other;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other})
               ? 0
               : other.pid;
}
