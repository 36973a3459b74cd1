/* TLS 1.3 on one stream socket, with a key that the two ends share. OpenSSL makes and checks the
 * records. A session only buffers them, so that one system call moves many.
 *
 * No call blocks. One thread may send while another receives. A record that fails its check gives
 * -EBADMSG from then on, and none of its bytes is delivered. */
#pragma once

#include "base/error.h"
#include "base/socket.h"

enum { MESH_TLS_KEY_BYTES = 32 };

struct mesh_tls;

/* Call this before making a session, on one thread at a time. See mesh_openssl_load. */
bool mesh_tls_load(const char *path, struct mesh_error *error);

struct mesh_tls *mesh_tls_new(const char key[MESH_TLS_KEY_BYTES], bool is_client,
                              struct mesh_error *error);
void mesh_tls_free(struct mesh_tls *tls); /* It may be null. */

/* Returns 1 once the handshake is over, 0 if it needs the peer's next message, or a negative errno
 * value. Nothing else may use the session until then. */
int mesh_tls_handshake(struct mesh_tls *tls, int fd);
/* Gives a secret that only the two ends of this very session have (RFC 9266). Call it between the
 * handshake and the first send. */
bool mesh_tls_export(struct mesh_tls *tls, unsigned char secret[MESH_TLS_KEY_BYTES],
                     struct mesh_error *error);

ssize_t mesh_tls_send(struct mesh_tls *tls, int fd, struct iovec *parts, unsigned count, int flags);
ssize_t mesh_tls_receive(struct mesh_tls *tls, int fd, struct iovec *parts, unsigned count);

/* Whether a receive has something to report that the socket no longer shows. `tls` may be null. */
bool mesh_tls_has_unread(const struct mesh_tls *tls);

/* These two are those of base/socket.h, through `tls` unless that is null.
 *
 * A byte counts as sent once the socket has taken its whole record. The bytes that were offered
 * after it may have been encrypted already, so the next send must begin with the same ones. */
static inline ssize_t mesh_stream_send(struct mesh_tls *tls, int fd, struct iovec *parts,
                                       unsigned count, int flags)
{
    return tls ? mesh_tls_send(tls, fd, parts, count, flags)
               : mesh_socket_send(fd, parts, count, flags);
}

static inline ssize_t mesh_stream_receive(struct mesh_tls *tls, int fd, struct iovec *parts,
                                          unsigned count)
{
    return tls ? mesh_tls_receive(tls, fd, parts, count) : mesh_socket_receive(fd, parts, count);
}
