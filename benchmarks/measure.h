/* The buffers, the timing and the check of the bytes, which the floors' programs share. */
#pragma once

#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/types.h>
#include <sys/uio.h>
#include <time.h>

enum {
    HUGE_PAGE = 2 << 20,
    MIN_SAMPLES = 3,
    MAX_SAMPLES = 1 << 20,
    SLACK_SECONDS = 60, /* beyond SECONDS, before an alarm ends a run that is stuck */
};

struct work {
    double seconds;
    double computing; /* the seconds of a busy loop before each operation, which are not timed */
    size_t pieces, piece_bytes;
    size_t span; /* of each buffer */
    char *source, *destination;
    struct iovec *from, *to;
    pid_t peer;
    int socket;
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        err(1, "calloc");
    return memory;
}

static char *map_buffer(size_t bytes, bool huge_pages)
{
    size_t padded = bytes + 2 * HUGE_PAGE;
    char *map = mmap(NULL, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (map == MAP_FAILED)
        err(1, "mmap");
    if (madvise(map, padded, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE))
        err(1, "madvise");
    return map + -(uintptr_t)map % HUGE_PAGE;
}

/* Seeded, so that two processes can each make the same bytes in pages of their own. */
static void fill_source(const struct work *work)
{
    uint64_t state = 1;
    for (size_t at = 0; at < work->span; at += sizeof state) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        memcpy(work->source + at, &state, sizeof state);
    }
}

static int by_value(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void measure(const struct work *work, void (*operation)(const struct work *))
{
    double *samples = allocate(MAX_SAMPLES, sizeof *samples);
    size_t count = 0;

    fill_source(work);
    operation(work); /* takes the page faults */
    memset(work->destination, 0, work->span);

    double last = now(), deadline = last + work->seconds;
    while (count < MIN_SAMPLES || (count < MAX_SAMPLES && last < deadline)) {
        for (double until = last + work->computing; last < until;)
            last = now();
        operation(work);
        double end = now();
        samples[count++] = end - last;
        last = end;
    }

    for (size_t i = 0; i < work->pieces; i++)
        if (memcmp(work->to[i].iov_base, work->from[i].iov_base, work->piece_bytes))
            errx(1, "piece %zu arrived with the wrong bytes", i);
    qsort(samples, count, sizeof *samples, by_value);
    printf("%.9g %.9g\n", samples[count / 2], samples[count * 99 / 100]);
    free(samples);
}
