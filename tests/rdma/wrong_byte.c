/* Under LD_PRELOAD, the device that $WRONG_BYTE_DEVICE names leaves out the last byte of each long
 * request, and still reports success. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

enum { LONG_BYTES = 32 << 10 }; /* A link's probe is shorter, so the link comes up. */

static struct ibv_context_ops provider;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
    for (struct ibv_send_wr *request = chain; request; request = request->next)
        if (request->num_sge == 1 && request->sg_list->length >= LONG_BYTES)
            request->sg_list->length--;
    return provider.post_send(qp, chain, refused);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    __typeof__(&ibv_open_device) real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), __func__);
    struct ibv_context *context = real(device);
    if (context && !strcmp(device->name, getenv("WRONG_BYTE_DEVICE"))) {
        provider = context->ops;
        context->ops.post_send = post_send;
    }
    return context;
}
