#include "transports/shm/copy.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

#include "base/cpu_quirks.h"
#include "transports/shm/gpu.h"
#include "transports/shm/liveness.h"

enum { SLICE_BYTES = MESH_INLINE_BYTES, SLICE_PIECES = 512, DEVICE_SLICE_PIECES = 4096 };
/* These are small, because the copy holds the peer's lock. */
enum { AT_ONCE_BYTES = 4 * MESH_KIB, AT_ONCE_PIECES = 16 };

_Static_assert(2 * SLICE_PIECES <= IOV_MAX, "a slice and its gaps must fit in one system call");
_Static_assert((int)SLICE_BYTES <= MESH_BOUNCE_SLICE_BYTES,
               "a slice must fit in the bounce buffer");

struct cma_call {
    struct iovec here[2 * SLICE_PIECES], there[SLICE_PIECES];
    char discarded[MESH_SHM_MOST_SIEVED + MESH_BOUNCE_STEP]; /* where the bytes of gaps go */
    struct mesh_bounce bounce;
};

struct copy_lane {
    struct mesh_lane lane;
    unsigned slot;
    unsigned here_count, there_count;
    struct cma_call *call; /* It is large and most lanes never use it, so it is made on demand. */
};

/* Copies by cross-memory attach, and returns 0 or an errno value. */
static int copy_by_cma(struct copy_lane *self, pid_t pid, enum mesh_op op)
{
    struct iovec *here = self->call->here, *here_end = here + self->here_count;
    struct iovec *there = self->call->there, *there_end = there + self->there_count;
    while (here < here_end) {
        ssize_t moved = (op == MESH_READ ? process_vm_readv : process_vm_writev)(
            pid, here, (size_t)(here_end - here), there, (size_t)(there_end - there), 0);
        if (moved <= 0)
            return moved ? errno : EFAULT;
        /* A short count can end in the middle of a piece. */
        here += mesh_iovec_advance(here, (size_t)moved);
        if (here < here_end)
            there += mesh_iovec_advance(there, (size_t)moved);
    }
    return 0;
}

static void copy_mapped(enum mesh_op op, const struct mesh_piece *piece)
{
    char *there = mesh_shm_rkey_of(piece->pair)->mapping + piece->remote_offset;
    if (op == MESH_READ)
        mesh_copy(mesh_piece_local(piece), there, piece->length);
    else
        mesh_copy(there, mesh_piece_local(piece), piece->length);
}

/* Adds a piece to the next system call. `follows` says that the last one was in the same region. */
static void add_unmapped(struct copy_lane *self, enum mesh_op op, const struct mesh_piece *piece,
                         bool follows)
{
    if (!self->call) {
        self->call = mesh_alloc(sizeof *self->call);
        memset(&self->call->bounce, 0, offsetof(struct mesh_bounce, reads));
    }
    char *there =
        (char *)(uintptr_t)(mesh_shm_rkey_of(piece->pair)->address + piece->remote_offset);
    struct iovec *last = self->call->there + self->there_count - follows;
    uintptr_t gap_start = follows ? (uintptr_t)last->iov_base + last->iov_len : 0;
    uint64_t gap = (uintptr_t)there - gap_start;
    if (follows && mesh_shm_sieves(op, piece->pair, piece->length, gap)) {
        /* At the same offset in a cache line, the copy is never a slow one (base/cpu_quirks.h). */
        char *discarded = self->call->discarded +
                          (gap_start - (uintptr_t)self->call->discarded) % MESH_BOUNCE_STEP;
        if (gap)
            self->call->here[self->here_count++] = (struct iovec){discarded, gap};
        last->iov_len += gap + piece->length;
    } else {
        self->call->there[self->there_count++] = (struct iovec){there, piece->length};
    }
    char *here = mesh_bounce_place(&self->call->bounce, op == MESH_READ, mesh_piece_local(piece),
                                   there, piece->length);
    self->call->here[self->here_count++] = (struct iovec){here, piece->length};
}

static int copy_slice(struct copy_lane *self, pid_t pid, const struct mesh_slice *slice,
                      struct mesh_error *error)
{
    if (mesh_lane_serves(&self->lane, MESH_QUEUE_DEVICE_BULK))
        return mesh_shm_gpu_copy(slice, error) ? 0 : ENODEV;
    enum mesh_op op = slice->op;
    const struct mesh_pair *last = NULL;
    struct mesh_piece piece;
    self->here_count = self->there_count = 0;
    for (struct mesh_iter iter = mesh_slice_iter(slice); mesh_iter_next(&iter, &piece);) {
        if (mesh_shm_rkey_of(piece.pair)->mapping) {
            copy_mapped(op, &piece);
        } else {
            add_unmapped(self, op, &piece, piece.pair == last);
            last = piece.pair;
        }
    }
    if (!last)
        return 0;
    int code = copy_by_cma(self, pid, op);
    mesh_bounce_finish(&self->call->bounce, !code);
    return code;
}

/* Returns 0, or an errno value if nothing may be copied. The slot must be released in either
 * case. */
static int acquire_slot(struct mesh_shm_link *link, unsigned slot)
{
    atomic_store(&link->guard->slots[slot].in_use, 1);
    return atomic_load(&link->guard->closed)       ? ECONNRESET
           : mesh_liveness_is_dead(link->liveness) ? ESRCH
                                                   : 0;
}

static void release_slot(struct mesh_shm_link *link, unsigned slot)
{
    atomic_store_explicit(&link->guard->slots[slot].in_use, 0, memory_order_release);
}

bool mesh_shm_copy_at_once(struct mesh_link *base, const struct mesh_plan *plan)
{
    if (plan->bytes > AT_ONCE_BYTES || plan->fragments > AT_ONCE_PIECES ||
        !mesh_shm_is_all_mapped(plan))
        return false;
    /* With no slice in flight, no lane is using slot 0. If the guard is closed, the transfer is
     * queued and a lane reports that. */
    struct mesh_shm_link *link = (struct mesh_shm_link *)base;
    bool is_open = !acquire_slot(link, 0);
    struct mesh_iter iter =
        mesh_iter_from((struct mesh_cursor){plan->pieces, 0}, (uint32_t)plan->bytes);
    for (struct mesh_piece piece; is_open && mesh_iter_next(&iter, &piece);)
        copy_mapped(plan->op, &piece);
    release_slot(link, 0);
    return is_open;
}

static bool progress(struct mesh_lane *lane)
{
    struct copy_lane *self = (struct copy_lane *)lane;
    struct mesh_shm_link *link = (struct mesh_shm_link *)lane->link;
    struct mesh_slice *slice = mesh_lane_take(
        lane, mesh_lane_serves(lane, MESH_QUEUE_DEVICE_BULK) ? DEVICE_SLICE_PIECES : SLICE_PIECES);
    if (!slice)
        return false;

    struct mesh_error error;
    int code = acquire_slot(link, self->slot);
    if (!code)
        code = copy_slice(self, link->pid, slice, &error);
    release_slot(link, self->slot);

    if (code == EFAULT) {
        mesh_fail(&error, MESH_ACCESS_DENIED,
                  "memory registered here or by peer '%s' has been unmapped or protected; "
                  "a raw pointer must stay valid until it is unregistered",
                  lane->link->peer->alias);
        mesh_lane_complete(lane, &error);
    } else if (code == ENODEV) {
        mesh_lane_complete(lane, &error);
    } else if (code == ECONNRESET) {
        mesh_link_fail(lane->link, MESH_CLOSED_BY_PEER);
    } else if (code == ESRCH && mesh_liveness_is_dead(link->liveness)) {
        mesh_link_fail(lane->link, "its process has exited");
    } else if (code) {
        mesh_link_fail(lane->link, "copying to or from its process failed: %s", strerror(code));
    } else {
        mesh_lane_complete(lane, NULL);
    }
    return true;
}

static void post(struct mesh_lane *lane)
{
    progress(lane);
}

static void close_lane(struct mesh_lane *lane)
{
    struct cma_call *call = ((struct copy_lane *)lane)->call;
    if (call)
        free(call->bounce.bytes);
    free(call);
}

struct mesh_lane *mesh_shm_copy_lane(unsigned slot, bool posts)
{
    struct copy_lane *self = mesh_alloc_zeroed(sizeof *self);
    self->slot = slot;
    self->lane.ops = (struct mesh_lane_ops){
        .progress = progress, .post = posts ? post : NULL, .close = close_lane};
    self->lane.fd = -1;
    self->lane.depth = 1;
    self->lane.window = self->lane.slice_bytes = SLICE_BYTES;
    return &self->lane;
}
