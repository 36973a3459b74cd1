/*
 * Measures what this machine can do with no transfer engine in the way. floors.py runs it.
 *
 *   floors KIND SECONDS PIECES PIECE_BYTES huge|small COMPUTING_SECONDS
 *
 * Repeats one operation for SECONDS, checks the bytes that it moved, and prints the median and the
 * 99th percentile of its duration, in seconds.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "measure.h"

/* Every other slot of the buffer, shuffled, so that no two pieces can be merged. */
static struct iovec *scatter(const struct work *work, char *buffer)
{
    struct iovec *pieces = allocate(work->pieces, sizeof *pieces);
    for (size_t i = 0; i < work->pieces; i++) {
        size_t other = (size_t)random() % (i + 1);
        pieces[i] = pieces[other];
        pieces[other] = (struct iovec){buffer + 2 * i * work->piece_bytes, work->piece_bytes};
    }
    return pieces;
}

/* Both poll rather than sleep, and return false once the other end has gone. */
static bool send_all(int socket, const char *bytes, size_t length)
{
    while (length) {
        ssize_t sent = send(socket, bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent >= 0) {
            bytes += sent;
            length -= (size_t)sent;
        } else if (errno == EPIPE || errno == ECONNRESET) {
            return false;
        } else if (errno != EAGAIN) {
            err(1, "send");
        }
    }
    return true;
}

static bool receive_all(int socket, char *bytes, size_t length)
{
    while (length) {
        ssize_t received = recv(socket, bytes, length, MSG_DONTWAIT);
        if (received > 0) {
            bytes += received;
            length -= (size_t)received;
        } else if (received == 0 || errno == ECONNRESET) {
            return false;
        } else if (errno != EAGAIN) {
            err(1, "recv");
        }
    }
    return true;
}

static void connect_over_loopback(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *generic = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int on = 1;

    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, generic, length) || listen(listener, 1) ||
        getsockname(listener, generic, &length))
        err(1, "listening on loopback");
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (ends[0] < 0 || connect(ends[0], generic, length))
        err(1, "connect");
    ends[1] = accept(listener, NULL, NULL);
    if (ends[1] < 0)
        err(1, "accept");
    for (int i = 0; i < 2; i++)
        if (setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on))
            err(1, "TCP_NODELAY");
    close(listener);
}

/* Returns once the peer has its bytes ready. It serves until the socket closes. */
static void start_peer(struct work *work, void (*serve)(const struct work *))
{
    int ends[2];
    char ready = 1;

    connect_over_loopback(ends);
    work->peer = fork();
    if (work->peer < 0)
        err(1, "fork");
    bool in_peer = work->peer == 0;
    work->socket = ends[in_peer];
    close(ends[!in_peer]);
    if (in_peer) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL))
            err(1, "prctl");
        fill_source(work);
        if (send_all(work->socket, &ready, 1))
            serve(work);
        _exit(0);
    }
    if (recv(work->socket, &ready, 1, 0) != 1)
        errx(1, "the peer did not start");
}

static void stop_peer(const struct work *work)
{
    int status;
    close(work->socket);
    if (waitpid(work->peer, &status, 0) < 0 || status != 0)
        errx(1, "the peer failed");
}

static void answer_requests(const struct work *work)
{
    char request[8];
    while (receive_all(work->socket, request, sizeof request) &&
           send_all(work->socket, work->source, work->piece_bytes)) {
    }
}

static void send_without_pause(const struct work *work)
{
    while (send_all(work->socket, work->source, work->piece_bytes)) {
    }
}

static void sleep_until_closed(const struct work *work)
{
    char byte;
    if (recv(work->socket, &byte, 1, 0) < 0)
        err(1, "recv");
}

static void receive_buffer(const struct work *work)
{
    if (!receive_all(work->socket, work->destination, work->piece_bytes))
        errx(1, "the peer closed the connection");
}

static void request_buffer(const struct work *work)
{
    static const char request[8];
    if (!send_all(work->socket, request, sizeof request))
        errx(1, "the peer closed the connection");
    receive_buffer(work);
}

static void read_from_peer(const struct work *work)
{
    for (size_t first = 0; first < work->pieces; first += IOV_MAX) {
        size_t count = work->pieces - first < IOV_MAX ? work->pieces - first : IOV_MAX;
        ssize_t moved =
            process_vm_readv(work->peer, work->to + first, count, work->from + first, count, 0);
        if (moved < 0)
            err(1, "process_vm_readv");
        if ((size_t)moved != count * work->piece_bytes)
            errx(1, "process_vm_readv stopped after %zd bytes", moved);
    }
}

static void copy_pieces(const struct work *work)
{
    for (size_t i = 0; i < work->pieces; i++)
        memcpy(work->to[i].iov_base, work->from[i].iov_base, work->piece_bytes);
}

static const struct kind {
    const char *name;
    void (*operation)(const struct work *);
    void (*serve)(const struct work *); /* NULL: no second process */
} kinds[] = {
    {"tcp-round-trip", request_buffer, answer_requests},
    {"tcp-stream", receive_buffer, send_without_pause},
    {"process-vm-readv", read_from_peer, sleep_until_closed},
    {"memcpy", copy_pieces, NULL},
};

static const struct kind *find_kind(const char *name)
{
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (!strcmp(kinds[i].name, name))
            return &kinds[i];
    errx(2, "no floor is called %s", name);
}

int main(int argc, char **argv)
{
    if (argc != 7)
        errx(2, "usage: floors KIND SECONDS PIECES PIECE_BYTES huge|small COMPUTING_SECONDS");
    const struct kind *kind = find_kind(argv[1]);
    struct work work = {
        .seconds = strtod(argv[2], NULL),
        .computing = strtod(argv[6], NULL),
        .pieces = strtoul(argv[3], NULL, 10),
        .piece_bytes = strtoul(argv[4], NULL, 10),
    };
    bool huge_pages = !strcmp(argv[5], "huge");
    if (!(work.seconds > 0) || !work.pieces || !work.piece_bytes)
        errx(2, "SECONDS, PIECES and PIECE_BYTES must be positive");
    alarm((unsigned)work.seconds + SLACK_SECONDS);

    work.span = (2 * work.pieces - 1) * work.piece_bytes;
    work.source = map_buffer(work.span, huge_pages);
    work.destination = map_buffer(work.span, huge_pages);
    work.from = scatter(&work, work.source);
    work.to = scatter(&work, work.destination);

    if (kind->serve)
        start_peer(&work, kind->serve);
    measure(&work, kind->operation);
    if (kind->serve)
        stop_peer(&work);
    free(work.from);
    free(work.to);
    return 0;
}
