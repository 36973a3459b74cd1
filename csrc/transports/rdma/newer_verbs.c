/* The calls that libibverbs gained after rdma-core 28. The module defines them for itself and finds
 * the library's at run time, so that one binary also loads on older distributions. */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

/* The definitions below are hidden, so this never finds them. */
#define IN_LIBRARY(name) ((__typeof__(&name))dlsym(RTLD_DEFAULT, #name))

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    __auto_type call = IN_LIBRARY(ibv_is_fork_initialized);
    return call ? call() : IBV_FORK_DISABLED; /* A second ibv_fork_init does no harm. */
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    __auto_type call = IN_LIBRARY(ibv_reg_dmabuf_mr);
    if (call)
        return call(pd, offset, length, iova, fd, access);
    errno = EOPNOTSUPP;
    return NULL;
}

static bool read_gid_attribute(struct ibv_context *context, const struct ibv_gid_entry *entry,
                               const char *attribute, char text[static 32])
{
    char path[IBV_SYSFS_PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/ports/%u/gid_attrs/%s/%u", context->device->ibdev_path,
             entry->port_num, attribute, entry->gid_index);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool ok = fscanf(file, "%31[^\n]", text) == 1;
    fclose(file);
    return ok;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    __auto_type call = IN_LIBRARY(_ibv_query_gid_ex);
    if (call)
        return call(context, port, index, entry, flags, size);
    *entry = (struct ibv_gid_entry){.gid_index = index, .port_num = port};
    if (ibv_query_gid(context, (uint8_t)port, (int)index, &entry->gid))
        return errno ? errno : EIO;
    if (!entry->gid.global.subnet_prefix && !entry->gid.global.interface_id)
        return ENODATA;
    /* Only a RoCE GID has a network interface. sysfs gives InfiniBand and RoCE v1 one name. */
    char text[32];
    if (!read_gid_attribute(context, entry, "ndevs", text))
        return 0;
    entry->ndev_ifindex = if_nametoindex(text);
    bool is_v2 = read_gid_attribute(context, entry, "types", text) && !strcmp(text, "RoCE v2");
    entry->gid_type = is_v2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
    return 0;
}
