/* Lanes that reach into the peer's memory themselves, with no help from its threads. */
#include <errno.h>
#include <limits.h>
#include <string.h>

#include "base/copy.h"
#include "core/peer.h"
#include "transports/local/detour.h"
#include "transports/local/life.h"
#include "transports/local/local.h"

enum { SLICE_BYTES = MR_INLINE_BYTES, SLICE_PIECES = 512, DEVICE_SLICE_PIECES = 4096 };
enum { AT_ONCE_BYTES = 4 * MR_KIB, AT_ONCE_PIECES = 16 }; /* other threads wait for these */

_Static_assert(SLICE_BYTES <= MR_INLINE_BYTES, "a slice must fit in the detour");

struct copy_lane {
    struct mr_lane lane;
    unsigned slot;
    struct iovec here[SLICE_PIECES], there[SLICE_PIECES];
    struct mr_detour detour;
};

/* Returns 0 or an errno value. */
static int copy_across(pid_t pid, enum mr_op op, struct iovec *here, struct iovec *there,
                       size_t count)
{
    while (count) {
        ssize_t moved = op == MR_READ ? process_vm_readv(pid, here, count, there, count, 0)
                                      : process_vm_writev(pid, here, count, there, count, 0);
        if (moved <= 0)
            return moved ? errno : EFAULT;
        /* A short count can end in the middle of a piece. */
        size_t left = (size_t)moved;
        for (; count && left >= here->iov_len; here++, there++, count--)
            left -= here->iov_len;
        if (left) {
            *here = (struct iovec){(char *)here->iov_base + left, here->iov_len - left};
            *there = (struct iovec){(char *)there->iov_base + left, here->iov_len};
        }
    }
    return 0;
}

static void copy_mapped(enum mr_op op, const struct mr_piece *piece)
{
    char *there = mr_local_binding_of(piece->pair)->mapping + piece->remote_offset;
    if (op == MR_READ)
        mr_copy(mr_piece_local(piece), there, piece->length);
    else
        mr_copy(there, mr_piece_local(piece), piece->length);
}

static int copy_slice(struct copy_lane *self, pid_t pid, const struct mr_slice *slice,
                      struct mr_error *error)
{
    if (mr_lane_serves(&self->lane, MR_QUEUE_DEVICE_BULK))
        return mr_device_copy(slice, error) ? 0 : ENODEV;
    enum mr_op op = slice->transfer->plan.op;
    size_t unmapped = 0;
    struct mr_piece piece;
    for (struct mr_walk walk = mr_slice_walk(slice); mr_walk_next(&walk, &piece);) {
        const struct mr_local_binding *remote = mr_local_binding_of(piece.pair);
        if (remote->mapping) {
            copy_mapped(op, &piece);
        } else {
            void *there = (void *)(uintptr_t)(remote->address + piece.remote_offset);
            char *here =
                mr_detour_place(&self->detour, op, mr_piece_local(&piece), there, piece.length);
            self->here[unmapped] = (struct iovec){here, piece.length};
            self->there[unmapped++] = (struct iovec){there, piece.length};
        }
    }
    int code = copy_across(pid, op, self->here, self->there, unmapped);
    mr_detour_finish(&self->detour, !code);
    return code;
}

/* Returns 0, or why nothing may be copied. In either case the slot must be left. */
static int enter_slot(struct mr_local_link *link, unsigned slot)
{
    atomic_store(&link->gate->slots[slot].in_use, 1);
    return atomic_load(&link->gate->closed) ? ECONNRESET : mr_life_is_over(link->life) ? ESRCH : 0;
}

static void leave_slot(struct mr_local_link *link, unsigned slot)
{
    atomic_store_explicit(&link->gate->slots[slot].in_use, 0, memory_order_release);
}

bool mr_local_copy_at_once(struct mr_link *base, const struct mr_plan *plan)
{
    if (plan->bytes > AT_ONCE_BYTES || plan->fragments > AT_ONCE_PIECES ||
        !mr_local_is_all_mapped(plan))
        return false;
    /* With no slice in flight, no lane is using its slot. A lane will report a shut gate. */
    struct mr_local_link *link = (struct mr_local_link *)base;
    bool is_open = !enter_slot(link, 0);
    struct mr_walk walk = mr_walk_from((struct mr_cursor){plan->pieces, 0}, (uint32_t)plan->bytes);
    for (struct mr_piece piece; is_open && mr_walk_next(&walk, &piece);)
        copy_mapped(plan->op, &piece);
    leave_slot(link, 0);
    return is_open;
}

static bool pump(struct mr_lane *lane)
{
    struct copy_lane *self = (struct copy_lane *)lane;
    struct mr_local_link *link = (struct mr_local_link *)lane->link;
    struct mr_slice *slice = mr_lane_take(
        lane, mr_lane_serves(lane, MR_QUEUE_DEVICE_BULK) ? DEVICE_SLICE_PIECES : SLICE_PIECES);
    if (!slice)
        return false;

    struct mr_error error;
    int code = enter_slot(link, self->slot);
    if (!code)
        code = copy_slice(self, link->pid, slice, &error);
    leave_slot(link, self->slot);

    if (code == EFAULT) {
        mr_fail(&error, MR_ACCESS_DENIED,
                "memory registered here or by peer '%s' has been unmapped or protected; "
                "a raw pointer must stay valid until it is unregistered",
                lane->link->peer->alias);
        mr_lane_complete(lane, &error);
    } else if (code == ENODEV) {
        mr_lane_complete(lane, &error);
    } else if (code == ECONNRESET) {
        mr_link_fail(lane->link, "it closed the connection");
    } else if (code == ESRCH) {
        mr_link_fail(lane->link, "its process has exited");
    } else if (code) {
        mr_link_fail(lane->link, "copying to or from its process failed: %s", strerror(code));
    } else {
        mr_lane_complete(lane, NULL);
    }
    return true;
}

static void post(struct mr_lane *lane)
{
    pump(lane);
}

static void close_lane(struct mr_lane *lane)
{
    mr_detour_free(&((struct copy_lane *)lane)->detour);
}

struct mr_lane *mr_local_copy_lane(unsigned slot, bool posts)
{
    static const struct mr_lane_ops posting = {.pump = pump, .post = post, .close = close_lane};
    static const struct mr_lane_ops plain = {.pump = pump, .close = close_lane};
    struct copy_lane *self = mr_alloc_zeroed(sizeof *self);
    self->slot = slot;
    self->lane.ops = posts ? &posting : &plain;
    self->lane.fd = -1;
    self->lane.depth = 1;
    self->lane.window = self->lane.slice_bytes = SLICE_BYTES;
    return &self->lane;
}
