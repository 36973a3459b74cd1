#include "transports/tcp/tcp.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/fork.h"
#include "bytestream/client.h"
#include "bytestream/server.h"
#include "link/peer.h"

enum {
    EXPRESS_BYTES = 32 * MESH_KIB,
    SLICE_BYTES = 2 * MESH_MIB,
    SLICE_PIECES = 512,
    SLICES_IN_FLIGHT = 256,
    WINDOW = 16 * MESH_MIB, /* enough for 100 Gb/s with a millisecond of delay */
    PACK_BELOW = 2 * MESH_KIB,
    READ_AHEAD = 8 * MESH_KIB,
    /* Copying small frames out of a buffer costs less than a system call for each. */
    EXPRESS_READ_AHEAD = 256 * MESH_KIB,
    WORTH_RECEIVING = 256 * MESH_KIB,
    NEAR_MICROSECONDS = 500,
};

struct socket_pipe {
    struct mesh_pipe pipe;
    struct mesh_tls *tls;
};

static struct mesh_tls *tls_of(struct mesh_pipe *pipe)
{
    return ((struct socket_pipe *)pipe)->tls;
}

static ssize_t send_parts(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    return mesh_stream_send(tls_of(pipe), pipe->fd, parts, count, 0);
}

static ssize_t receive_parts(struct mesh_pipe *pipe, struct iovec *parts, unsigned count)
{
    return mesh_stream_receive(tls_of(pipe), pipe->fd, parts, count);
}

static void close_socket(struct mesh_pipe *pipe)
{
    /* Reset the connection, so that bytes still in the send buffer are dropped and not delivered
     * late. */
    struct linger at_once = {1, 0};
    setsockopt(pipe->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    mesh_fd_close(&pipe->fd);
    mesh_tls_free(tls_of(pipe));
    free(pipe);
}

/* Replaces BBR by Reno on a short path. BBR paces each burst at the rate of the traffic before it,
 * which there can halve a transfer's speed. Any user may choose Reno, and on such a path it acts as
 * Cubic does. Any other algorithm is left alone, and so is BBR if these calls fail. */
static void avoid_pacing_nearby(int fd)
{
    char algorithm[16] = "";
    struct tcp_info path = {.tcpi_min_rtt = UINT32_MAX};
    socklen_t algorithm_size = sizeof algorithm, path_size = sizeof path;
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, algorithm, &algorithm_size);
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &path, &path_size);
    if (!strncmp(algorithm, "bbr", 3) && path.tcpi_min_rtt < NEAR_MICROSECONDS)
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

static struct mesh_lane *open_lane(struct mesh_tcp_socket socket, bool is_client, bool is_express,
                                   struct mesh_error *error)
{
    static const struct mesh_pipe_ops ops = {send_parts, receive_parts, NULL, close_socket};
    int fd = mesh_fd_own(fcntl(socket.fd, F_DUPFD_CLOEXEC, 0));
    if (fd < 0) {
        mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "dup", errno);
        mesh_tls_free(socket.tls);
        return NULL;
    }
    avoid_pacing_nearby(fd);
    struct socket_pipe model = {{&ops, fd, true, PACK_BELOW,
                                 is_express ? EXPRESS_READ_AHEAD : READ_AHEAD,
                                 socket.tls ? 0 : WORTH_RECEIVING},
                                socket.tls};
    struct mesh_pipe *pipe = mesh_alloc_copy(&model, sizeof model);
    return is_client ? mesh_bytestream_client(pipe, SLICE_PIECES, error)
                     : mesh_bytestream_server(pipe, error);
}

bool mesh_tcp_add_sockets(struct mesh_link *link, struct mesh_tcp_socket outbound,
                          struct mesh_tcp_socket inbound, struct mesh_error *error)
{
    unsigned pair = link->lane_count / 2;
    struct mesh_lane *client = open_lane(outbound, true, !pair, error);
    if (!client) {
        mesh_tls_free(inbound.tls);
        return false;
    }
    client->queues = 1u << (pair ? MESH_QUEUE_BULK : MESH_QUEUE_EXPRESS);
    client->by_caller = pair < 2;
    client->batches = !pair;
    client->thread_index = pair;
    client->depth = SLICES_IN_FLIGHT;
    client->window = WINDOW;
    client->slice_bytes = SLICE_BYTES;
    mesh_link_add_lane(link, client);

    struct mesh_lane *server = open_lane(inbound, false, !pair, error);
    if (!server)
        return false;
    server->thread_index = pair;
    mesh_link_add_lane(link, server);
    return true;
}

static int route(struct mesh_link *link, const struct mesh_plan *plan)
{
    (void)link;
    return plan->bytes <= EXPRESS_BYTES ? MESH_QUEUE_EXPRESS : MESH_QUEUE_BULK;
}

struct mesh_link *mesh_tcp_link_new(struct mesh_peer *peer)
{
    static const struct mesh_transport tcp = {.route = route};
    return mesh_link_new(sizeof(struct mesh_link), &tcp, peer);
}
