/* The part of OpenSSL's interface that is used, which is the same from version 1.1.1 on. It is
 * declared here so that building needs no headers. A test compares it with OpenSSL's own. */
#pragma once

#include <stddef.h>

struct bio_st;
struct bio_method_st;
struct ssl_st;
struct ssl_ctx_st;
struct ssl_method_st;

#define MESH_OPENSSL_CONSTANTS(X)                                                                  \
    X(BIO_CTRL_FLUSH, 11)                                                                          \
    X(BIO_FLAGS_READ, 1)                                                                           \
    X(BIO_FLAGS_SHOULD_RETRY, 8)                                                                   \
    X(BIO_TYPE_SOURCE_SINK, 0x400)                                                                 \
    X(OPENSSL_VERSION, 0)                                                                          \
    X(SSL_CTRL_SET_MIN_PROTO_VERSION, 123)                                                         \
    X(SSL_CTRL_SET_SESS_CACHE_MODE, 44)                                                            \
    X(SSL_KEY_UPDATE_NOT_REQUESTED, 0)                                                             \
    X(SSL_SESS_CACHE_OFF, 0)                                                                       \
    X(SSL3_RT_MAX_PLAIN_LENGTH, 16384)                                                             \
    X(TLS1_3_VERSION, 0x304)

/* Each entry has a result, a name and the parameters. */
#define MESH_OPENSSL_CALLS(X)                                                                      \
    X(void *, BIO_get_data, struct bio_st *)                                                       \
    X(struct bio_method_st *, BIO_meth_new, int, const char *)                                     \
    X(int, BIO_meth_set_ctrl, struct bio_method_st *,                                              \
      long (*)(struct bio_st *, int, long, void *))                                                \
    X(int, BIO_meth_set_read, struct bio_method_st *, int (*)(struct bio_st *, char *, int))       \
    X(int, BIO_meth_set_write, struct bio_method_st *,                                             \
      int (*)(struct bio_st *, const char *, int))                                                 \
    X(struct bio_st *, BIO_new, const struct bio_method_st *)                                      \
    X(void, BIO_set_data, struct bio_st *, void *)                                                 \
    X(void, BIO_set_flags, struct bio_st *, int)                                                   \
    X(void, BIO_set_init, struct bio_st *, int)                                                    \
    X(void, ERR_clear_error, void)                                                                 \
    X(const char *, OpenSSL_version, int)                                                          \
    X(long, SSL_CTX_ctrl, struct ssl_ctx_st *, int, long, void *)                                  \
    X(void, SSL_CTX_free, struct ssl_ctx_st *)                                                     \
    X(struct ssl_ctx_st *, SSL_CTX_new, const struct ssl_method_st *)                              \
    X(int, SSL_CTX_set_ciphersuites, struct ssl_ctx_st *, const char *)                            \
    X(int, SSL_CTX_set_num_tickets, struct ssl_ctx_st *, size_t)                                   \
    X(void, SSL_CTX_set_psk_client_callback, struct ssl_ctx_st *,                                  \
      unsigned (*)(struct ssl_st *, const char *, char *, unsigned, unsigned char *, unsigned))    \
    X(void, SSL_CTX_set_psk_server_callback, struct ssl_ctx_st *,                                  \
      unsigned (*)(struct ssl_st *, const char *, unsigned char *, unsigned))                      \
    X(int, SSL_do_handshake, struct ssl_st *)                                                      \
    X(int, SSL_export_keying_material, struct ssl_st *, unsigned char *, size_t, const char *,     \
      size_t, const unsigned char *, size_t, int)                                                  \
    X(void, SSL_free, struct ssl_st *)                                                             \
    X(struct bio_st *, SSL_get_rbio, const struct ssl_st *)                                        \
    X(int, SSL_key_update, struct ssl_st *, int)                                                   \
    X(struct ssl_st *, SSL_new, struct ssl_ctx_st *)                                               \
    X(int, SSL_pending, const struct ssl_st *)                                                     \
    X(int, SSL_read_ex, struct ssl_st *, void *, size_t, size_t *)                                 \
    X(int, SSL_session_reused, const struct ssl_st *)                                              \
    X(void, SSL_set_accept_state, struct ssl_st *)                                                 \
    X(void, SSL_set_bio, struct ssl_st *, struct bio_st *, struct bio_st *)                        \
    X(void, SSL_set_connect_state, struct ssl_st *)                                                \
    X(int, SSL_write_ex, struct ssl_st *, const void *, size_t, size_t *)                          \
    X(const struct ssl_method_st *, TLS_method, void)
