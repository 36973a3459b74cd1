#include "link/control.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/fork.h"
#include "base/socket.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire formats are little-endian");

enum { HEADER_BYTES = 8, READ_AHEAD = 4096, MAX_BACKLOG = 4 * MESH_MAX_FRAME_BODY };

void mesh_control_init(struct mesh_control *control, int fd)
{
    pthread_mutex_init(&control->lock, NULL);
    control->fd = fd;
}

static void discard(struct mesh_backlog *backlog)
{
    free(backlog->bytes);
    *backlog = (struct mesh_backlog){0};
}

void mesh_control_close(struct mesh_control *control)
{
    pthread_mutex_lock(&control->lock);
    mesh_fd_close(&control->fd);
    discard(&control->outgoing);
    discard(&control->incoming);
    pthread_mutex_unlock(&control->lock);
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

static void flush(struct mesh_control *control)
{
    struct mesh_backlog *out = &control->outgoing;
    while (out->start < out->end && !control->send_error) {
        struct iovec unsent = {out->bytes + out->start, out->end - out->start};
        ssize_t sent = mesh_socket_send(control->fd, &unsent, 1);
        if (!sent)
            return;
        if (sent > 0)
            out->start += (size_t)sent;
        else
            control->send_error = (int)-sent;
    }
    out->start = out->end = 0;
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
            flush(control);
        } else {
            control->send_error = ENOBUFS;
            shutdown(control->fd, SHUT_RDWR);
        }
    }
    pthread_mutex_unlock(&control->lock);
}

int mesh_control_flush(struct mesh_control *control)
{
    pthread_mutex_lock(&control->lock);
    flush(control);
    int code = control->send_error;
    pthread_mutex_unlock(&control->lock);
    return code;
}

int mesh_control_receive(struct mesh_control *control, struct mesh_frame *frame)
{
    struct mesh_backlog *in = &control->incoming;
    for (;;) {
        size_t held = in->end - in->start, wanted = HEADER_BYTES;
        if (held >= HEADER_BYTES) {
            uint32_t header[2];
            memcpy(header, in->bytes + in->start, HEADER_BYTES);
            if (header[1] > MESH_MAX_FRAME_BODY)
                return EMSGSIZE;
            wanted += header[1];
            if (held >= wanted) {
                *frame =
                    (struct mesh_frame){header[0], header[1], in->bytes + in->start + HEADER_BYTES};
                in->start += wanted;
                return 0;
            }
        }
        if (!make_room(in, wanted - held))
            return ENOMEM;
        struct iovec room = {in->bytes + in->end, in->capacity - in->end};
        ssize_t got = mesh_socket_receive(control->fd, &room, 1);
        if (got <= 0)
            return got ? (int)-got : EAGAIN;
        in->end += (size_t)got;
    }
}
