#include "transports/shm/fd_passing.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/fork.h"

enum { BACKLOG = 16, FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC };

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MESH_SHM_FDS * sizeof(int))];
};

static int fail_call(int fd, const char *call, struct mesh_error *error)
{
    mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, call, errno);
    mesh_fd_close(&fd);
    return -1;
}

static int refuse(int fd, const char *reason, struct mesh_error *error)
{
    mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "%s", reason);
    mesh_fd_close(&fd);
    return -1;
}

static socklen_t abstract_address(struct sockaddr_un *address, const char *name)
{
    size_t length = strnlen(name, sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

/* Returns the socket if this process's user is at its other end, and otherwise closes it. */
static int check_user(int fd, pid_t *pid, struct mesh_error *error)
{
    struct ucred other;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other}))
        return fail_call(fd, "getsockopt", error);
    if (other.uid != geteuid())
        return refuse(fd, "another user's process is on the Unix socket", error);
    *pid = other.pid;
    return fd;
}

/* Takes the same time wherever the two differ. */
static bool is_same_token(const char *one, const char *other)
{
    volatile char difference = 0;
    for (int i = 0; i < MESH_SHM_TOKEN_BYTES; i++)
        difference |= one[i] ^ other[i];
    return !difference;
}

int mesh_fds_listen(const char *name, struct mesh_error *error)
{
    struct sockaddr_un address;
    socklen_t length = abstract_address(&address, name);
    int fd = mesh_fd_own(socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0));
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, length) || listen(fd, BACKLOG))
        return fail_call(fd, "listening on a Unix socket", error);
    return fd;
}

int mesh_fds_send(const char *name, const char *token, const int fds[MESH_SHM_FDS],
                  struct mesh_error *error)
{
    struct sockaddr_un address;
    socklen_t length = abstract_address(&address, name);
    int fd = mesh_fd_own(socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0));
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, length))
        return fail_call(fd, "connecting to the peer's Unix socket", error);
    if (check_user(fd, &(pid_t){0}, error) < 0)
        return -1;
    union rights rights = {.bytes = {0}};
    rights.header.cmsg_len = CMSG_LEN(MESH_SHM_FDS * sizeof *fds);
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), fds, MESH_SHM_FDS * sizeof *fds);
    struct iovec body = {(void *)token, MESH_SHM_TOKEN_BYTES};
    struct msghdr message = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    return sendmsg(fd, &message, MSG_NOSIGNAL) < 0 ? fail_call(fd, "sendmsg", error) : fd;
}

int mesh_fds_receive(int listener, const char *token, int fds[MESH_SHM_FDS], pid_t *pid,
                     struct mesh_error *error)
{
    int fd = mesh_fd_own(accept4(listener, NULL, NULL, FLAGS));
    if (fd < 0)
        return fail_call(fd, "accepting on a Unix socket", error);
    if (check_user(fd, pid, error) < 0)
        return -1;
    char presented[MESH_SHM_TOKEN_BYTES];
    union rights rights;
    struct iovec body = {presented, sizeof presented};
    /* The length leaves out the padding, in which the kernel would put one descriptor more. */
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = CMSG_LEN(MESH_SHM_FDS * sizeof *fds)};
    ssize_t length = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    if (length < 0)
        return fail_call(fd, "recvmsg", error);

    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    size_t count = 0;
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        count = (header->cmsg_len - CMSG_LEN(0)) / sizeof *fds;
        memcpy(fds, CMSG_DATA(header), count * sizeof *fds);
    }
    for (size_t i = 0; i < count; i++)
        mesh_fd_own(fds[i]);
    bool is_peer = length == sizeof presented && is_same_token(presented, token);
    if (is_peer && count == MESH_SHM_FDS)
        return fd;
    for (size_t i = 0; i < count; i++)
        mesh_fd_close(&fds[i]);
    return refuse(fd,
                  is_peer ? "the peer's descriptors did not arrive; check `ulimit -n`"
                          : "a process other than the peer is on the Unix socket",
                  error);
}
