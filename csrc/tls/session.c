#include "tls/session.h"

#include <string.h>

#include "base/system.h"
#include "tls/openssl.h"

enum {
    RECORD_BYTES = MESH_SSL3_RT_MAX_PLAIN_LENGTH,
    /* A batch shares a system call, and must stay in the processor's cache until then. */
    BATCH_BYTES = 256 * MESH_KIB,
    BATCH_RECORDS = 64,
    /* A smaller part costs less to copy into a shared record than to give a record of its own. */
    GATHER_BELOW = 8 * MESH_KIB,
    /* RFC 8446 allows 2^24.5 records for each AES-GCM key, and OpenSSL does not count them. */
    RECORDS_PER_KEY = 1 << 16,
};

struct record {
    size_t end; /* in `out` */
    size_t plain_bytes;
};

struct mesh_tls {
    pthread_mutex_t lock; /* a leaf lock, which guards all that the receiver does not own */
    struct ssl_st *ssl;
    bool is_broken;
    bool is_starved; /* OpenSSL has stopped because `in` is empty. */
    char key[MESH_TLS_KEY_BYTES];

    size_t out_start, out_end;
    unsigned first_record, record_count, records_with_key;
    struct record records[BATCH_RECORDS];

    /* The thread that receives owns these and `in`. Others may read the flag. */
    size_t in_start, in_end;
    atomic_bool has_unread;

    char gathered[RECORD_BYTES], in[BATCH_BYTES], out[BATCH_BYTES + 2 * RECORD_BYTES];
};

static struct ssl_ctx_st *context;
static struct bio_method_st *buffers;

/* OpenSSL calls the functions from here to `give_client_key`, while the session is locked. */

static int read_buffer(struct bio_st *bio, char *bytes, int most)
{
    struct mesh_tls *tls = mesh_openssl.BIO_get_data(bio);
    size_t length = MESH_MIN((size_t)most, tls->in_end - tls->in_start);
    if ((tls->is_starved = !length)) {
        mesh_openssl.BIO_set_flags(bio, MESH_BIO_FLAGS_READ | MESH_BIO_FLAGS_SHOULD_RETRY);
        return -1;
    }
    memcpy(bytes, tls->in + tls->in_start, length);
    tls->in_start += length;
    return (int)length;
}

static int write_buffer(struct bio_st *bio, const char *bytes, int length)
{
    struct mesh_tls *tls = mesh_openssl.BIO_get_data(bio);
    if ((size_t)length > sizeof tls->out - tls->out_end)
        return -1;
    memcpy(tls->out + tls->out_end, bytes, (size_t)length);
    tls->out_end += (size_t)length;
    return length;
}

static long control_buffers(struct bio_st *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == MESH_BIO_CTRL_FLUSH;
}

static unsigned give_key(struct ssl_st *ssl, const char *identity, unsigned char *key,
                         unsigned room)
{
    (void)identity;
    struct mesh_tls *tls = mesh_openssl.BIO_get_data(mesh_openssl.SSL_get_rbio(ssl));
    if (room < sizeof tls->key)
        return 0;
    memcpy(key, tls->key, sizeof tls->key);
    return sizeof tls->key;
}

static unsigned give_client_key(struct ssl_st *ssl, const char *hint, char *identity,
                                unsigned identity_room, unsigned char *key, unsigned room)
{
    strncpy(identity, "meshrdma", identity_room);
    return give_key(ssl, hint, key, room);
}

static bool fail_setup(struct mesh_error *error, enum mesh_status status, const char *what)
{
    mesh_openssl.ERR_clear_error();
    return mesh_fail(error, status, "%s cannot %s",
                     mesh_openssl.OpenSSL_version(MESH_OPENSSL_VERSION), what);
}

bool mesh_tls_load(const char *path, struct mesh_error *error)
{
    const struct mesh_openssl_calls *ssl = &mesh_openssl;
    if (!mesh_openssl_load(path, error))
        return false;
    if (context)
        return true;
    struct ssl_ctx_st *made = ssl->SSL_CTX_new(ssl->TLS_method());
    if (!buffers)
        buffers = ssl->BIO_meth_new(MESH_BIO_TYPE_SOURCE_SINK, "meshrdma");
    if (!made || !buffers || !ssl->BIO_meth_set_read(buffers, read_buffer) ||
        !ssl->BIO_meth_set_write(buffers, write_buffer) ||
        !ssl->BIO_meth_set_ctrl(buffers, control_buffers) ||
        !ssl->SSL_CTX_ctrl(made, MESH_SSL_CTRL_SET_MIN_PROTO_VERSION, MESH_TLS1_3_VERSION, NULL) ||
        !ssl->SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") ||
        !ssl->SSL_CTX_set_num_tickets(made, 0)) {
        ssl->SSL_CTX_free(made);
        return fail_setup(error, MESH_TRANSPORT_UNAVAILABLE, "offer TLS 1.3 with AES-GCM");
    }
    ssl->SSL_CTX_ctrl(made, MESH_SSL_CTRL_SET_SESS_CACHE_MODE, MESH_SSL_SESS_CACHE_OFF, NULL);
    ssl->SSL_CTX_set_psk_client_callback(made, give_client_key);
    ssl->SSL_CTX_set_psk_server_callback(made, give_key);
    context = made;
    return true;
}

struct mesh_tls *mesh_tls_new(const char key[MESH_TLS_KEY_BYTES], bool is_client,
                              struct mesh_error *error)
{
    struct mesh_tls *tls = mesh_buffers_map(sizeof *tls, error);
    if (!tls)
        return NULL;
    pthread_mutex_init(&tls->lock, NULL);
    memcpy(tls->key, key, sizeof tls->key);
    struct bio_st *bio;
    if (!(tls->ssl = mesh_openssl.SSL_new(context)) || !(bio = mesh_openssl.BIO_new(buffers))) {
        mesh_tls_free(tls);
        fail_setup(error, MESH_OUT_OF_RESOURCES, "allocate a session");
        return NULL;
    }
    mesh_openssl.BIO_set_data(bio, tls);
    mesh_openssl.BIO_set_init(bio, 1);
    mesh_openssl.SSL_set_bio(tls->ssl, bio, bio);
    (is_client ? mesh_openssl.SSL_set_connect_state : mesh_openssl.SSL_set_accept_state)(tls->ssl);
    return tls;
}

void mesh_tls_free(struct mesh_tls *tls)
{
    if (!tls)
        return;
    mesh_openssl.SSL_free(tls->ssl);
    pthread_mutex_destroy(&tls->lock);
    mesh_buffers_unmap(tls, sizeof *tls);
}

static void break_session(struct mesh_tls *tls)
{
    tls->is_broken = true;
    mesh_openssl.ERR_clear_error(); /* Python's ssl module shares this thread's queue of errors. */
}

/* Sends until `out` is empty or the socket is full. Returns 0 or a negative errno value. */
static ssize_t flush(struct mesh_tls *tls, int fd, int flags)
{
    while (tls->out_start < tls->out_end) {
        struct iovec unsent = {tls->out + tls->out_start, tls->out_end - tls->out_start};
        ssize_t sent = mesh_socket_send(fd, &unsent, 1, flags);
        if (sent <= 0)
            return sent;
        tls->out_start += (size_t)sent;
    }
    return 0;
}

/* `in` must be empty. */
static ssize_t fill(struct mesh_tls *tls, int fd)
{
    ssize_t got = mesh_socket_receive(fd, &(struct iovec){tls->in, sizeof tls->in}, 1);
    if (got > 0) {
        tls->in_start = 0;
        tls->in_end = (size_t)got;
    }
    return got;
}

int mesh_tls_handshake(struct mesh_tls *tls, int fd)
{
    for (;;) {
        tls->is_starved = false;
        bool is_over = mesh_openssl.SSL_do_handshake(tls->ssl) == 1;
        /* A server that shows a certificate instead of proving the key also ends the handshake. */
        if (is_over ? !mesh_openssl.SSL_session_reused(tls->ssl) : !tls->is_starved)
            break_session(tls);
        if (tls->is_broken)
            return -EBADMSG;
        /* The messages are far smaller than any socket's buffer. */
        ssize_t result = flush(tls, fd, 0);
        if (result || tls->out_start < tls->out_end)
            return result ? (int)result : -ENOBUFS;
        tls->out_start = tls->out_end = 0;
        if (is_over) {
            explicit_bzero(tls->key, sizeof tls->key);
            atomic_store(&tls->has_unread, tls->in_start < tls->in_end);
            return 1;
        }
        if ((result = fill(tls, fd)) <= 0)
            return (int)result;
    }
}

bool mesh_tls_export(struct mesh_tls *tls, unsigned char secret[MESH_TLS_KEY_BYTES],
                     struct mesh_error *error)
{
    static const char label[] = "EXPORTER-Channel-Binding";
    return mesh_openssl.SSL_export_keying_material(tls->ssl, secret, MESH_TLS_KEY_BYTES, label,
                                                   sizeof label - 1, NULL, 0, 0) == 1 ||
           fail_setup(error, MESH_TRANSPORT_UNAVAILABLE, "export a session's secret");
}

static void add_record(struct mesh_tls *tls, const char *bytes, size_t length)
{
    bool needs_key = ++tls->records_with_key == RECORDS_PER_KEY;
    if (needs_key)
        tls->records_with_key = 0;
    if ((needs_key && !mesh_openssl.SSL_key_update(tls->ssl, MESH_SSL_KEY_UPDATE_NOT_REQUESTED)) ||
        !mesh_openssl.SSL_write_ex(tls->ssl, bytes, length, &length))
        break_session(tls);
    else
        tls->records[tls->record_count++] = (struct record){tls->out_end, length};
}

static bool has_room(const struct mesh_tls *tls)
{
    return !tls->is_broken && tls->out_end < BATCH_BYTES && tls->record_count < BATCH_RECORDS;
}

/* Makes one batch of records from the front of the parts. */
static void encrypt(struct mesh_tls *tls, const struct iovec *part, const struct iovec *end)
{
    size_t done = 0; /* of `part` */
    while (part < end && has_room(tls)) {
        const char *bytes = (char *)part->iov_base + done;
        size_t length = MESH_MIN(part->iov_len - done, RECORD_BYTES);
        if ((done += length) == part->iov_len)
            part++, done = 0;
        for (; length < RECORD_BYTES && part < end && part->iov_len < GATHER_BELOW &&
               part->iov_len <= RECORD_BYTES - length;
             part++) {
            if (bytes != tls->gathered)
                bytes = memcpy(tls->gathered, bytes, length);
            memcpy(tls->gathered + length, part->iov_base, part->iov_len);
            length += part->iov_len;
        }
        if (length)
            add_record(tls, bytes, length);
    }
}

ssize_t mesh_tls_send(struct mesh_tls *tls, int fd, struct iovec *parts, unsigned count, int flags)
{
    pthread_mutex_lock(&tls->lock);
    if (!tls->record_count)
        encrypt(tls, parts, parts + count);
    ssize_t result = tls->is_broken ? -EBADMSG : flush(tls, fd, flags);
    while (result >= 0 && tls->first_record < tls->record_count &&
           tls->records[tls->first_record].end <= tls->out_start)
        result += (ssize_t)tls->records[tls->first_record++].plain_bytes;
    if (tls->first_record == tls->record_count)
        tls->first_record = tls->record_count = 0;
    if (tls->out_start == tls->out_end && !tls->record_count)
        tls->out_start = tls->out_end = 0;
    pthread_mutex_unlock(&tls->lock);
    return result;
}

/* Delivers what has been received. Returns 0 only if no whole record is left. */
static ssize_t decrypt(struct mesh_tls *tls, const struct iovec *part, const struct iovec *end)
{
    pthread_mutex_lock(&tls->lock);
    size_t total = 0, done = 0, got;
    bool has_unread = true;
    while (has_unread && part < end && !tls->is_broken) {
        if (done == part->iov_len) {
            part++, done = 0;
            continue;
        }
        tls->is_starved = false;
        if (mesh_openssl.SSL_read_ex(tls->ssl, (char *)part->iov_base + done, part->iov_len - done,
                                     &got))
            total += got, done += got;
        else if (!tls->is_starved)
            break_session(tls);
        has_unread = tls->in_start < tls->in_end || mesh_openssl.SSL_pending(tls->ssl);
    }
    atomic_store_explicit(&tls->has_unread, has_unread || tls->is_broken, memory_order_relaxed);
    ssize_t result = tls->is_broken && !total ? -EBADMSG : (ssize_t)total;
    pthread_mutex_unlock(&tls->lock);
    return result;
}

ssize_t mesh_tls_receive(struct mesh_tls *tls, int fd, struct iovec *parts, unsigned count)
{
    /* Pollers are edge-triggered, so 0 must mean that the socket is empty. */
    for (;;) {
        ssize_t got = mesh_tls_has_unread(tls) ? decrypt(tls, parts, parts + count) : 0;
        if (got || mesh_tls_has_unread(tls) || (got = fill(tls, fd)) <= 0)
            return got;
        atomic_store_explicit(&tls->has_unread, true, memory_order_relaxed);
    }
}

bool mesh_tls_has_unread(const struct mesh_tls *tls)
{
    return tls && atomic_load_explicit(&tls->has_unread, memory_order_relaxed);
}
