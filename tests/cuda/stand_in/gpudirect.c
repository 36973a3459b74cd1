/* Imitates the GPUDirect kernel modules by wrapping libibverbs. A device range is registered as the
 * host memory that holds its bytes, with the device address as its iova. */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <string.h>
#include <unistd.h>

#include "stand_in.h"

#undef ibv_reg_mr

static struct ibv_mr *really_register(struct ibv_pd *pd, uint64_t address, size_t length,
                                      uint64_t iova, unsigned access)
{
    __typeof__(&ibv_reg_mr_iova2) real =
        dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_iova2");
    return real(pd, (void *)address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    uint64_t understood = stand_in_settings.has_peer_memory ? DEVICE_BIT : 0;
    return really_register(pd, (uintptr_t)address & ~understood, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    uint64_t range[2], page = (uint64_t)sysconf(_SC_PAGESIZE);
    if (pread(fd, range, sizeof range, 0) != sizeof range || offset + length > range[1] ||
        iova % page != offset % page) {
        errno = EINVAL;
        return NULL;
    }
    const char *nic = pd->context->device->name;
    if (stand_in_settings.refused_nics >> (nic[strlen(nic) - 1] - '0') & 1) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    stand_in_counters.attachments++;
    return really_register(pd, (range[0] & ~DEVICE_BIT) + offset, length, iova, (unsigned)access);
}
