/*
 * Measures a plain TLS 1.3 stream between two network namespaces. floors.py runs it.
 *
 *   tls_stream SECONDS BYTES READ_BUFFER WRITE_BUFFER RECEIVER_NAMESPACE SENDER_NAMESPACE ADDRESS
 *
 * One process, at ADDRESS, passes a buffer of BYTES to SSL_write again and again. The other fills
 * a buffer of BYTES from SSL_read, and prints the times as floors.c does. With a READ_BUFFER or a
 * WRITE_BUFFER of 0, that end makes system calls for each record, as OpenSSL does by default.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "measure.h"

static unsigned char key[32];
static SSL *stream;

static void require(bool succeeded, const char *what)
{
    if (!succeeded) {
        ERR_print_errors_fp(stderr);
        errx(1, "%s failed", what);
    }
}

/* A socket stays in the namespace in which it was made. */
static int socket_in(const char *namespace)
{
    int file = open(namespace, O_RDONLY);
    if (file < 0 || setns(file, CLONE_NEWNET))
        err(1, "entering %s", namespace);
    close(file);
    int made = socket(AF_INET, SOCK_STREAM, 0);
    if (made < 0)
        err(1, "socket");
    return made;
}

static int connect_to_sender(int receiver, int listener, const char *host)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    struct sockaddr *generic = (struct sockaddr *)&address;
    socklen_t length = sizeof address;

    if (inet_pton(AF_INET, host, &address.sin_addr) != 1)
        errx(2, "%s is not an IPv4 address", host);
    if (bind(listener, generic, length) || listen(listener, 1) ||
        getsockname(listener, generic, &length) || connect(receiver, generic, length))
        err(1, "connecting to %s", host);
    int sender = accept(listener, NULL, NULL);
    if (sender < 0)
        err(1, "accept");
    close(listener);
    return sender;
}

static unsigned find_key(SSL *ssl, const char *identity, unsigned char *out, unsigned room)
{
    (void)ssl, (void)identity;
    require(room >= sizeof key, "passing the key");
    memcpy(out, key, sizeof key);
    return sizeof key;
}

static unsigned offer_key(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *out, unsigned room)
{
    (void)hint;
    snprintf(identity, identity_room, "floor");
    return find_key(ssl, identity, out, room);
}

static void open_stream(int socket)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    require(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"),
            "choosing TLS 1.3 with AES-128-GCM");
    SSL_CTX_set_psk_server_callback(context, find_key);
    SSL_CTX_set_psk_client_callback(context, offer_key);
    stream = SSL_new(context);
    require(stream && SSL_set_fd(stream, socket), "SSL_new");
    SSL_CTX_free(context);
}

static _Noreturn void send_until_killed(const struct work *work, int socket, long write_buffer)
{
    size_t sent;

    if (prctl(PR_SET_PDEATHSIG, SIGKILL))
        err(1, "prctl");
    fill_source(work);
    open_stream(socket);
    require(SSL_accept(stream) == 1, "SSL_accept");
    if (write_buffer) {
        BIO *buffer = BIO_new(BIO_f_buffer()), *out = BIO_new_socket(socket, BIO_NOCLOSE);
        require(buffer && out && BIO_set_write_buffer_size(buffer, write_buffer) == 1, "BIO_new");
        SSL_set0_wbio(stream, BIO_push(buffer, out));
    }
    for (;;)
        require(SSL_write_ex(stream, work->source, work->span, &sent), "SSL_write");
}

static void receive_buffer(const struct work *work)
{
    for (size_t at = 0, received; at < work->span; at += received)
        require(SSL_read_ex(stream, work->destination + at, work->span - at, &received),
                "SSL_read");
}

int main(int argc, char **argv)
{
    if (argc != 8)
        errx(2, "usage: tls_stream SECONDS BYTES READ_BUFFER WRITE_BUFFER RECEIVER_NAMESPACE "
                "SENDER_NAMESPACE ADDRESS");
    size_t bytes = strtoul(argv[2], NULL, 10), read_buffer = strtoul(argv[3], NULL, 10);
    struct work work = {
        .seconds = strtod(argv[1], NULL),
        .pieces = 1,
        .piece_bytes = bytes,
        .span = bytes,
        .source = map_buffer(bytes, true),
        .destination = map_buffer(bytes, true),
    };
    work.from = &(struct iovec){work.source, bytes};
    work.to = &(struct iovec){work.destination, bytes};
    if (!(work.seconds > 0) || !bytes)
        errx(2, "SECONDS and BYTES must be positive");
    alarm((unsigned)work.seconds + SLACK_SECONDS);
    require(RAND_bytes(key, sizeof key) == 1, "RAND_bytes");

    work.socket = socket_in(argv[5]);
    int sender = connect_to_sender(work.socket, socket_in(argv[6]), argv[7]);
    work.peer = fork();
    if (work.peer < 0)
        err(1, "fork");
    if (work.peer == 0) {
        close(work.socket);
        send_until_killed(&work, sender, strtol(argv[4], NULL, 10));
    }
    close(sender);

    open_stream(work.socket);
    SSL_set_read_ahead(stream, read_buffer > 0);
    SSL_set_default_read_buffer_len(stream, read_buffer);
    require(SSL_connect(stream) == 1, "SSL_connect");
    measure(&work, receive_buffer);
    if (kill(work.peer, SIGKILL) || waitpid(work.peer, NULL, 0) < 0)
        err(1, "stopping the sender");
    SSL_free(stream);
    return 0;
}
