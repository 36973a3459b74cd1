#include "base/page_locks.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/mappings.h"
#include "base/system.h"

enum {
    /* mlock holds up the process's other page faults, so one call covers no more than this. */
    STEP_BYTES = 64 * MESH_MIB,
    /* Each edge between locked and unlocked pages splits a mapping. This leaves the program half of
     * the default vm.max_map_count, beyond which its allocations would fail. */
    MAX_EDGES = 32768,
};

enum state {
    LOCKED,
    IGNORED, /* mlock has no effect on hugetlbfs, or on a driver's mappings. */
    LOST,    /* An audit has found the pages unlocked. */
    STATES,
};

/* A segment reaches to the start of the next. The last one has no users. */
struct segment {
    uintptr_t start;
    unsigned users;
    bool was_locked;  /* The program had locked some of it first. */
    enum state state; /* It stays IGNORED or LOST until the segment has no users. */
};

static struct table {
    pthread_mutex_t lock;
    struct segment *segments;
    size_t count, capacity, edges;
    _Atomic uint64_t bytes[STATES]; /* in the segments that have users */
    uint64_t other_bytes;           /* what else the process had locked at the last audit */
} table = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* A child inherits no locks on pages. */
static void forget_all(void)
{
    table = (struct table){.lock = PTHREAD_MUTEX_INITIALIZER};
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_all);
}

static struct segment before(size_t index)
{
    return index ? table.segments[index - 1] : (struct segment){0};
}

/* Returns the index of the first segment that starts at the address or after it. */
static size_t first_from(uintptr_t address)
{
    size_t low = 0;
    for (size_t high = table.count; low < high;) {
        size_t middle = (low + high) / 2;
        if (table.segments[middle].start < address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Returns the index of the segment that starts at the address, which it makes if need be. */
static size_t split_at(uintptr_t address)
{
    size_t low = first_from(address);
    if (low < table.count && table.segments[low].start == address)
        return low;
    if (table.count == table.capacity)
        table.segments = mesh_grow(table.segments, &table.capacity, sizeof *table.segments);
    struct segment *place = table.segments + low;
    memmove(place + 1, place, (table.count++ - low) * sizeof *place);
    *place = before(low);
    place->start = address;
    return low;
}

static void merge_with_previous(size_t index)
{
    struct segment *place = table.segments + index, previous = before(index);
    if (place->users == previous.users && place->was_locked == previous.was_locked &&
        place->state == previous.state)
        memmove(place, place + 1, (--table.count - index) * sizeof *place);
}

static bool is_edge(size_t index)
{
    return !table.segments[index].users != !before(index).users;
}

static void set_users(size_t index, unsigned users)
{
    table.edges -= (size_t)is_edge(index) + is_edge(index + 1);
    table.segments[index].users = users;
    table.edges += (size_t)is_edge(index) + is_edge(index + 1);
}

/* On Linux this msync writes and discards nothing. */
static bool is_any_locked(uintptr_t start, size_t length)
{
    return msync((void *)start, length, MS_ASYNC | MS_INVALIDATE) && errno == EBUSY;
}

/* Returns 0 or an errno value. The user is counted in either case. */
static int add_user(size_t index)
{
    struct segment *segment = table.segments + index;
    size_t length = segment[1].start - segment->start;
    set_users(index, segment->users + 1);
    if (segment->users > 1) { /* The pages may have been replaced since the last audit. */
        bool is_lost = segment->state == LOCKED ? !is_any_locked(segment->start, length)
                                                : segment->state == LOST;
        return is_lost ? EBUSY : 0;
    }
    segment->was_locked = is_any_locked(segment->start, length);
    int code = syscall(SYS_mlock2, segment->start, length, MLOCK_ONFAULT) ? errno : 0;
    segment->state = code || is_any_locked(segment->start, length) ? LOCKED : IGNORED;
    table.bytes[segment->state] += length;
    return code;
}

static void remove_user(size_t index)
{
    struct segment *segment = table.segments + index;
    set_users(index, segment->users - 1);
    if (segment->users)
        return;
    size_t length = segment[1].start - segment->start;
    table.bytes[segment->state] -= length;
    /* This fails only if the program has unmapped the pages, which has unlocked them. Sanitizers
     * replace libc's munlock with one that does nothing. */
    if (!segment->was_locked && segment->state == LOCKED)
        syscall(SYS_munlock, segment->start, length);
    segment->was_locked = false;
    segment->state = LOCKED;
}

/* Adds or removes one user of whole pages. A failure to add changes nothing. */
static bool change(uintptr_t start, uintptr_t end, bool adds, struct mesh_error *error)
{
    pthread_mutex_lock(&table.lock);
    size_t first = split_at(start), last = split_at(end), at = adds ? first : last;
    int code = 0;
    while (at < last && !code)
        code = add_user(at++);
    bool is_crowded = adds && table.edges > MAX_EDGES;
    while ((!adds || code || is_crowded) && at > first)
        remove_user(--at);
    for (at = last + 1; at > first;)
        merge_with_previous(--at);
    pthread_mutex_unlock(&table.lock);
    if (code == EBUSY)
        return mesh_fail(error, MESH_REGISTRATION_FAILED,
                         "another registration still has the pages that these have replaced");
    if (code)
        return mesh_fail(error, MESH_REGISTRATION_FAILED,
                         "mlock failed: %s; check `ulimit -l` and vm.max_map_count",
                         strerror(code));
    return !is_crowded ||
           mesh_fail(error, MESH_REGISTRATION_FAILED,
                     "%d separate ranges are locked already; register fewer and larger tensors",
                     MAX_EDGES / 2);
}

static void unlock_steps(uintptr_t start, uintptr_t end)
{
    for (uintptr_t at = start; at < end; at += STEP_BYTES)
        change(at, MESH_MIN(at + STEP_BYTES, end), false, NULL);
}

bool mesh_pages_lock(const void *base, uint64_t length, struct mesh_error *error)
{
    struct mesh_pages pages = mesh_pages_of(base, length);
    for (uintptr_t at = pages.start; at < pages.end; at += STEP_BYTES) {
        if (!change(at, MESH_MIN(at + STEP_BYTES, pages.end), true, error)) {
            unlock_steps(pages.start, at);
            return false;
        }
    }
    return true;
}

void mesh_pages_unlock(const void *base, uint64_t length)
{
    struct mesh_pages pages = mesh_pages_of(base, length);
    unlock_steps(pages.start, pages.end);
}

/* Needs the lock. */
static bool overlaps(uintptr_t start, uintptr_t end, enum state state)
{
    size_t after = first_from(start + 1);
    for (size_t at = after ? after - 1 : 0; at < table.count && table.segments[at].start < end;
         at++)
        if (table.segments[at].users && table.segments[at].state == state)
            return true;
    return false;
}

static bool has_lost_segment(uintptr_t start, uintptr_t end)
{
    pthread_mutex_lock(&table.lock);
    bool has_one = overlaps(start, end, LOST);
    pthread_mutex_unlock(&table.lock);
    return has_one;
}

bool mesh_pages_are_locked(const void *base, uint64_t length)
{
    struct mesh_pages pages = mesh_pages_of(base, length);
    return is_any_locked(pages.start, 1) &&
           is_any_locked(mesh_pages_of((void *)(pages.end - 1), 1).start, 1) &&
           !(table.bytes[LOST] && has_lost_segment(pages.start, pages.end));
}

/* The range is one mapping or one gap, so its pages are all locked or all not. */
static void audit_range(uintptr_t start, uintptr_t end)
{
    if (start >= end || !overlaps(start, end, LOCKED) || is_any_locked(start, 1))
        return;
    size_t first = split_at(start), last = split_at(end);
    for (struct segment *it = table.segments + first; it < table.segments + last; it++) {
        if (!it->users || it->state != LOCKED)
            continue;
        it->state = LOST;
        table.bytes[LOST] += it[1].start - it->start;
        table.bytes[LOCKED] -= it[1].start - it->start;
    }
    for (size_t at = last + 1; at > first;)
        merge_with_previous(--at);
}

static bool audit_mappings(void)
{
    struct mesh_mappings mapping;
    if (!mesh_mappings_open(&mapping, NULL))
        return false;
    for (uintptr_t checked = 0; mesh_mappings_next(&mapping); checked = mapping.end) {
        audit_range(checked, mapping.start);
        audit_range(mapping.start, mapping.end);
    }
    mesh_mappings_close(&mapping);
    return true;
}

static bool read_locked_bytes(uint64_t *bytes)
{
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        return false;
    char line[128];
    uint64_t kib = 0;
    while (fgets(line, sizeof line, status) && sscanf(line, "VmLck: %" SCNu64, &kib) != 1)
        continue;
    fclose(status);
    *bytes = kib * MESH_KIB;
    return true;
}

/* Listing the mappings is slow, so it is done only if the kernel's total is not the expected one.
 */
void mesh_pages_audit(void)
{
    pthread_mutex_lock(&table.lock);
    uint64_t total;
    if (table.bytes[LOCKED] && read_locked_bytes(&total) &&
        total != table.bytes[LOCKED] + table.other_bytes && audit_mappings())
        table.other_bytes = total - table.bytes[LOCKED];
    pthread_mutex_unlock(&table.lock);
}
