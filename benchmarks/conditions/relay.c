/* relay NEAR FAR MICROSECONDS: makes two tun devices, and passes each one's packets to the other
 * after a delay. It stands in for netem, which some kernels lack. It prints a line once the
 * devices exist, and exits when its standard input closes. */

#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 512, MAX_PACKET = 65535, NANOSECONDS = 1000000000 };

struct packet {
    int64_t due;
    size_t length;
    char bytes[MAX_PACKET];
};

struct direction {
    int from, to;
    int64_t delay;
    uint64_t taken, passed; /* the queue holds the packets between the two counts */
    struct packet queue[SLOTS];
};

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * NANOSECONDS + time.tv_nsec;
}

static int make_tun(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) < 0)
        err(1, "cannot make the tun device %s", name);
    return fd;
}

/* Returns whether it took a packet. While the queue is full they wait in the device. */
static int take(struct direction *way)
{
    if (way->taken - way->passed == SLOTS)
        return 0;
    struct packet *packet = &way->queue[way->taken % SLOTS];
    ssize_t length = read(way->from, packet->bytes, sizeof packet->bytes);
    if (length < 0 && errno != EAGAIN)
        err(1, "read");
    if (length <= 0)
        return 0;
    packet->length = (size_t)length;
    packet->due = now() + way->delay;
    way->taken++;
    return 1;
}

/* Returns whether it passed a packet on. */
static int pass(struct direction *way)
{
    struct packet *packet = &way->queue[way->passed % SLOTS];
    if (way->passed == way->taken || packet->due > now())
        return 0;
    /* EIO is a device that is not up yet, which loses packets as a cable would. */
    if (write(way->to, packet->bytes, packet->length) < 0 && errno != EIO)
        err(1, "write");
    way->passed++;
    return 1;
}

static void await_work(const struct direction *way)
{
    uint64_t queued = way->taken - way->passed;
    int64_t left = queued ? way->queue[way->passed % SLOTS].due - now() : NANOSECONDS;
    if (left <= 0)
        return;
    struct pollfd arrival = {.fd = way->from, .events = queued < SLOTS ? POLLIN : 0};
    struct timespec timeout = {left / NANOSECONDS, left % NANOSECONDS};
    if (ppoll(&arrival, 1, &timeout, NULL) < 0 && errno != EINTR)
        err(1, "ppoll");
}

static void *relay(void *way)
{
    for (;;)
        if (take(way) + pass(way) == 0)
            await_work(way);
    return NULL;
}

int main(int argc, char **argv)
{
    static struct direction ways[2];
    if (argc != 4)
        errx(2, "usage: relay NEAR FAR MICROSECONDS");
    if (prctl(PR_SET_TIMERSLACK, 1UL) < 0) /* the default would add 50 us to each delay */
        err(1, "prctl");

    int devices[2] = {make_tun(argv[1]), make_tun(argv[2])};
    for (int i = 0; i < 2; i++) {
        pthread_t thread;
        ways[i].from = devices[i];
        ways[i].to = devices[1 - i];
        ways[i].delay = 1000 * atoll(argv[3]);
        if ((errno = pthread_create(&thread, NULL, relay, &ways[i])))
            err(1, "pthread_create");
    }
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF)
        continue;
    return 0;
}
