#include "link/control.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/fork.h"
#include "tls/session.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire formats are little-endian");

enum { HEADER_BYTES = 8, READ_AHEAD = 4096, MAX_BACKLOG = 4 * MESH_MAX_FRAME_BODY };

void mesh_control_init(struct mesh_control *control, int fd)
{
    pthread_mutex_init(&control->lock, NULL);
    pthread_mutex_init(&control->receive_lock, NULL);
    control->fd = fd;
    control->poller = -1;
}

void mesh_control_use_rings(struct mesh_control *control, struct mesh_control_ring *in,
                            struct mesh_control_ring *out)
{
    control->in_ring.ring = in;
    control->out_ring.ring = out;
}

bool mesh_control_watch(struct mesh_control *control, int poller, void *tag,
                        struct mesh_error *error)
{
    pthread_mutex_lock(&control->lock);
    if ((control->awaits_room = mesh_poller_add(poller, control->fd, true, tag, error))) {
        control->poller = poller;
        control->tag = tag;
    }
    bool is_watched = control->awaits_room;
    pthread_mutex_unlock(&control->lock);
    return is_watched;
}

static void discard(struct mesh_backlog *backlog)
{
    free(backlog->bytes);
    *backlog = (struct mesh_backlog){0};
}

void mesh_control_close(struct mesh_control *control)
{
    pthread_mutex_lock(&control->receive_lock);
    pthread_mutex_lock(&control->lock);
    if (control->poller >= 0)
        mesh_poller_remove(control->poller, control->fd);
    control->poller = -1;
    mesh_fd_close(&control->fd);
    mesh_tls_free(control->tls);
    control->tls = NULL;
    discard(&control->outgoing);
    discard(&control->incoming);
    pthread_mutex_unlock(&control->lock);
    pthread_mutex_unlock(&control->receive_lock);
}

static bool make_room(struct mesh_backlog *backlog, size_t more)
{
    size_t held = backlog->end - backlog->start;
    if (!held && backlog->capacity > 16 * READ_AHEAD)
        discard(backlog); /* One large message should not cost memory for good. */
    if (backlog->capacity - backlog->end >= more)
        return true;
    if (held + more > MAX_BACKLOG)
        return false;
    size_t capacity = 2 * held + MESH_MAX(more, READ_AHEAD);
    char *bytes = malloc(capacity);
    if (!bytes)
        return false;
    if (held)
        memcpy(bytes, backlog->bytes + backlog->start, held);
    free(backlog->bytes);
    *backlog = (struct mesh_backlog){bytes, 0, held, capacity};
    return true;
}

static bool has_rings(const struct mesh_control *control)
{
    return control->in_ring.ring;
}

static bool is_in_dialogue(struct mesh_control *control)
{
    return atomic_load_explicit(&control->answers, memory_order_relaxed) >= MESH_DIALOGUE_ANSWERS;
}

/* The functions from here to `end_dialogue` need the lock. */

static void break_socket(struct mesh_control *control, int code)
{
    control->send_error = code;
    shutdown(control->fd, SHUT_RDWR);
}

/* Any change makes the poller report what is true already. A socket is nearly always writable, so
 * asking for room also serves to wake the monitor thread. */
static void update_poller(struct mesh_control *control, bool awaits_room)
{
    bool reads = !control->is_disarmed || has_rings(control);
    control->awaits_room =
        awaits_room || (control->outgoing.start < control->outgoing.end && !has_rings(control));
    struct epoll_event event = {EPOLLET | (reads ? EPOLLIN : 0) |
                                    (control->awaits_room ? EPOLLOUT : 0),
                                {.ptr = control->tag}};
    if (control->poller >= 0 && epoll_ctl(control->poller, EPOLL_CTL_MOD, control->fd, &event))
        break_socket(control, errno);
}

/* Either lock will do for this one. A full socket has bytes that will wake the other end anyway,
 * and the monitor thread finds a broken one by itself. */
static void wake_other_end(struct mesh_control *control)
{
    mesh_socket_send(control->fd, &(struct iovec){"", 1}, 1, 0);
}

static ssize_t write_to_ring(struct mesh_control *control, const char *bytes, size_t length)
{
    struct mesh_control_ring *ring = control->out_ring.ring;
    ssize_t written = mesh_control_ring_write(&control->out_ring, bytes, length);
    if (!written) {
        /* Either the reader sees this request, or the second try sees the room that it has made. */
        atomic_store(&ring->writer_wants_room, 1);
        written = mesh_control_ring_write(&control->out_ring, bytes, length);
    }
    if (written > 0 && !atomic_load(&ring->reader_is_awake) &&
        !atomic_exchange(&ring->reader_is_awake, 1))
        wake_other_end(control);
    return written;
}

static void flush(struct mesh_control *control, int flags)
{
    struct mesh_backlog *out = &control->outgoing;
    while (out->start < out->end && !control->send_error) {
        struct iovec unsent = {out->bytes + out->start, out->end - out->start};
        ssize_t sent = has_rings(control)
                           ? write_to_ring(control, unsent.iov_base, unsent.iov_len)
                           : mesh_stream_send(control->tls, control->fd, &unsent, 1, flags);
        if (!sent) {
            if (!control->awaits_room && !has_rings(control))
                update_poller(control, true);
            return;
        }
        if (sent > 0)
            out->start += (size_t)sent;
        else
            control->send_error = (int)-sent;
    }
    out->start = out->end = 0;
}

static void uncork(struct mesh_control *control)
{
    /* This fails only on a broken socket, which the monitor thread finds by itself. */
    if (control->is_corked && control->fd >= 0)
        setsockopt(control->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    control->is_corked = false;
}

static void arm(struct mesh_control *control)
{
    struct mesh_control_ring *ring = control->in_ring.ring;
    control->is_disarmed = false;
    if (ring)
        atomic_store(&ring->reader_is_awake, 0);
    /* Either the writer sees that it must wake us, or we see its bytes here. */
    if (!ring || atomic_load(&ring->written) != atomic_load(&ring->read))
        update_poller(control, ring || mesh_tls_has_unread(control->tls));
}

static void end_dialogue(struct mesh_control *control)
{
    atomic_store_explicit(&control->answers, 0, memory_order_relaxed);
    uncork(control);
    if (control->is_disarmed && !control->is_borrowed)
        arm(control);
}

/* Whether the answer to such a frame goes to the event loop, which does not poll for it. */
static bool is_answered_to_agent(enum mesh_frame_type type)
{
    return type == MESH_FRAME_PYTHON || type == MESH_FRAME_REVOKE;
}

void mesh_control_send(struct mesh_control *control, enum mesh_frame_type type, const void *body,
                       size_t length)
{
    struct mesh_backlog *out = &control->outgoing;
    uint32_t header[2] = {type, (uint32_t)length};
    pthread_mutex_lock(&control->lock);
    if (control->fd >= 0 && !control->send_error) {
        if (length <= MESH_MAX_FRAME_BODY && make_room(out, HEADER_BYTES + length)) {
            memcpy(out->bytes + out->end, header, HEADER_BYTES);
            if (length)
                memcpy(out->bytes + out->end + HEADER_BYTES, body, length);
            out->end += HEADER_BYTES + length;
            /* The kernel sends a corked ack even if this process exits, unless the socket then has
             * unread bytes. Bytes that arrive later push it out. */
            control->is_corked = type == MESH_FRAME_ARRIVED && !control->is_corked &&
                                 !has_rings(control) && is_in_dialogue(control) &&
                                 !control->may_have_unread;
            flush(control, control->is_corked ? MSG_MORE : 0);
        } else {
            break_socket(control, ENOBUFS);
        }
        if (is_answered_to_agent(type))
            end_dialogue(control);
    }
    pthread_mutex_unlock(&control->lock);
}

int mesh_control_flush(struct mesh_control *control)
{
    pthread_mutex_lock(&control->lock);
    flush(control, 0);
    int code = control->send_error;
    pthread_mutex_unlock(&control->lock);
    return code;
}

void mesh_control_report_again(struct mesh_control *control)
{
    pthread_mutex_lock(&control->lock);
    update_poller(control, true);
    pthread_mutex_unlock(&control->lock);
}

void mesh_control_end_dialogue(struct mesh_control *control)
{
    pthread_mutex_lock(&control->lock);
    end_dialogue(control);
    pthread_mutex_unlock(&control->lock);
}

bool mesh_control_borrow(struct mesh_control *control)
{
    pthread_mutex_lock(&control->lock);
    bool is_free = !control->is_borrowed && control->poller >= 0;
    if (is_free) {
        /* The program waits again without having answered, and the sender may be waiting too. */
        uncork(control);
        bool was_armed = !control->is_disarmed;
        control->is_borrowed = control->is_disarmed = true;
        if (was_armed && has_rings(control))
            atomic_store(&control->in_ring.ring->reader_is_awake, 1);
        else if (was_armed)
            update_poller(control, false);
    }
    pthread_mutex_unlock(&control->lock);
    return is_free;
}

void mesh_control_hand_back(struct mesh_control *control)
{
    pthread_mutex_lock(&control->lock);
    control->is_borrowed = false;
    if (!is_in_dialogue(control))
        arm(control);
    pthread_mutex_unlock(&control->lock);
}

/* Returns how many bytes the first frame has, or its header if that has not all been read. */
static size_t frame_bytes(const struct mesh_backlog *in, uint32_t header[2])
{
    if (in->end - in->start < HEADER_BYTES)
        return HEADER_BYTES;
    memcpy(header, in->bytes + in->start, HEADER_BYTES);
    return HEADER_BYTES + (size_t)header[1];
}

int mesh_control_peek(struct mesh_control *control, struct mesh_frame *frame)
{
    struct mesh_backlog *in = &control->incoming;
    uint32_t header[2] = {0};
    if (frame_bytes(in, header) > in->end - in->start)
        return header[1] > MESH_MAX_FRAME_BODY ? EMSGSIZE : EAGAIN;
    *frame = (struct mesh_frame){header[0], header[1], in->bytes + in->start + HEADER_BYTES};
    return 0;
}

void mesh_control_consume(struct mesh_control *control, const struct mesh_frame *frame)
{
    struct mesh_backlog *in = &control->incoming;
    if ((in->start += HEADER_BYTES + frame->length) == in->end)
        in->start = in->end = 0;
}

static ssize_t read_from_ring(struct mesh_control *control, char *bytes, size_t length)
{
    _Atomic uint32_t *wants_room = &control->in_ring.ring->writer_wants_room;
    ssize_t got = mesh_control_ring_read(&control->in_ring, bytes, length);
    if (got > 0 && atomic_load(wants_room) && atomic_exchange(wants_room, 0))
        wake_other_end(control);
    return got;
}

int mesh_control_read(struct mesh_control *control)
{
    struct mesh_backlog *in = &control->incoming;
    uint32_t header[2] = {0};
    size_t held = in->end - in->start, wanted = frame_bytes(in, header);
    if (held >= wanted)
        return 0;
    if (header[1] > MESH_MAX_FRAME_BODY)
        return EMSGSIZE;
    if (!make_room(in, wanted - held))
        return ENOMEM;
    struct iovec room = {in->bytes + in->end, in->capacity - in->end};
    ssize_t got = has_rings(control) ? read_from_ring(control, room.iov_base, room.iov_len)
                                     : mesh_stream_receive(control->tls, control->fd, &room, 1);
    if (got <= 0)
        return got ? (int)-got : EAGAIN;
    in->end += (size_t)got;
    control->may_have_unread = (size_t)got == room.iov_len || mesh_tls_has_unread(control->tls);
    return 0;
}

/* Takes the wake-ups off the socket, asks for the next one, and looks at the ring once more. The
 * end of the socket counts only once the ring is empty. Returns 0 if there may be more. */
static int read_before_sleeping(struct mesh_control *control)
{
    char wakeups[READ_AHEAD];
    ssize_t got = mesh_socket_receive(control->fd, &(struct iovec){wakeups, sizeof wakeups}, 1);
    pthread_mutex_lock(&control->lock);
    if (!control->is_disarmed)
        atomic_store(&control->in_ring.ring->reader_is_awake, 0);
    pthread_mutex_unlock(&control->lock);
    int code = mesh_control_read(control);
    return code != EAGAIN || !got ? code : got > 0 ? 0 : (int)-got;
}

int mesh_control_receive(struct mesh_control *control, struct mesh_frame *frame)
{
    int code;
    while ((code = mesh_control_peek(control, frame)) == EAGAIN) {
        code = mesh_control_read(control);
        if (code == EAGAIN && has_rings(control))
            code = read_before_sleeping(control);
        if (code)
            return code;
    }
    if (!code)
        mesh_control_consume(control, frame);
    return code;
}
