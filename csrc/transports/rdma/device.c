#include "transports/rdma/device.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/fork.h"

#define MEMLOCK_REMEDY                                                                             \
    "raise it with `ulimit -l unlimited` (Docker: --ulimit memlock=-1; systemd: "                  \
    "LimitMEMLOCK=infinity)"

static bool may_be_memlock(int code, uint64_t *limit)
{
    struct rlimit memlock;
    if ((code != ENOMEM && code != EPERM) || getrlimit(RLIMIT_MEMLOCK, &memlock))
        return false;
    *limit = memlock.rlim_cur;
    return memlock.rlim_cur != RLIM_INFINITY;
}

/* ENOMEM from verbs is about a limit of the NIC or of pinned memory, which does not pass. */
static bool lacks_descriptors(int code)
{
    return code == EMFILE || code == ENFILE;
}

bool mesh_rdma_fail(struct mesh_error *error, const struct mesh_rdma_device *device,
                    const char *call, int code)
{
    uint64_t limit;
    if (lacks_descriptors(code))
        return mesh_fail_call(error, MESH_OUT_OF_RESOURCES, call, code);
    if (may_be_memlock(code, &limit))
        return mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE,
                         "%s on %s failed: %s. RLIMIT_MEMLOCK is %" PRIu64
                         " bytes; " MEMLOCK_REMEDY,
                         call, mesh_rdma_device_name(device), strerror(code), limit);
    return mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "%s on %s failed: %s", call,
                     mesh_rdma_device_name(device), strerror(code));
}

bool mesh_rdma_fail_to_register(struct mesh_error *error, const struct mesh_rdma_device *device,
                                const char *what, uint64_t bytes, int code)
{
    uint64_t limit;
    if (may_be_memlock(code, &limit))
        return mesh_fail(error, MESH_REGISTRATION_FAILED,
                         "cannot pin the %" PRIu64 " bytes of '%s' for %s: %s. RLIMIT_MEMLOCK is "
                         "%" PRIu64 " bytes, and every registration counts; " MEMLOCK_REMEDY,
                         bytes, what, mesh_rdma_device_name(device), strerror(code), limit);
    return mesh_fail(error, MESH_REGISTRATION_FAILED,
                     "ibv_reg_mr of the %" PRIu64 " bytes of '%s' on %s failed: %s", bytes, what,
                     mesh_rdma_device_name(device), strerror(code));
}

static void prepare_for_forks(void)
{
    /* Kernels before 5.12 may move a pinned page away from the NIC on a fork. This fails, with
     * nothing to be done about it, if another library has registered memory already. */
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) {
        setenv("RDMAV_HUGEPAGES_SAFE", "1", 0);
        ibv_fork_init();
    }
}

struct ibv_device **mesh_rdma_list_devices(int *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct ibv_device **devices = ibv_get_device_list(count);
    if (!devices)
        *count = 0;
    if (*count)
        pthread_once(&once, prepare_for_forks);
    return devices;
}

static struct ibv_context *open_by_name(const char *name, struct mesh_error *error)
{
    int count;
    struct ibv_device **devices = mesh_rdma_list_devices(&count);
    struct ibv_context *context = NULL;
    mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "there is no RDMA device '%s'", name);
    for (int i = 0; i < count; i++) {
        if (strcmp(ibv_get_device_name(devices[i]), name) ||
            (context = ibv_open_device(devices[i])))
            continue;
        if (lacks_descriptors(errno))
            mesh_fail_call(error, MESH_OUT_OF_RESOURCES, "ibv_open_device", errno);
        else
            mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE,
                      "ibv_open_device on %s failed: %s; is /dev/infiniband accessible?", name,
                      strerror(errno));
    }
    if (devices)
        ibv_free_device_list(devices);
    return context;
}

/* Of the hardware drivers only mlx5 has it. Soft-RoCE claims it too, but as of Linux 7.3 it copies
 * from and to the start of a page, whatever the offset. */
static bool has_odp(const struct mesh_rdma_device *device)
{
    const uint32_t mellanox = 0x02c9;
    const uint32_t needed = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
    struct ibv_device_attr_ex extended = {0};
    return device->limits.vendor_id == mellanox &&
           !ibv_query_device_ex(device->context, NULL, &extended) &&
           extended.odp_caps.general_caps & IBV_ODP_SUPPORT &&
           (extended.odp_caps.per_transport_caps.rc_odp_caps & needed) == needed;
}

static bool set_up(struct mesh_rdma_device *device, struct mesh_error *error)
{
    if (fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK))
        return mesh_rdma_fail(error, device, "fcntl", errno);
    int code = ibv_query_device(device->context, &device->limits);
    if (code)
        return mesh_rdma_fail(error, device, "ibv_query_device", code);
    device->has_odp = has_odp(device);
    if (!(device->pd = ibv_alloc_pd(device->context)))
        return mesh_rdma_fail(error, device, "ibv_alloc_pd", errno);

    /* It gets a page of its own, since fork protection hides whole pages from a child. */
    void *page = mmap(NULL, sizeof *device->scratch, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return mesh_rdma_fail(error, device, "mmap", errno);
    device->scratch = page;
    device->scratch_mr = ibv_reg_mr(device->pd, page, sizeof *device->scratch,
                                    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    return device->scratch_mr || mesh_rdma_fail(error, device, "ibv_reg_mr", errno);
}

struct mesh_rdma_device *mesh_rdma_device_open(const char *name, enum mesh_rdma_pins pins,
                                               struct mesh_error *error)
{
    struct ibv_context *context = open_by_name(name, error);
    if (!context)
        return NULL;
    struct mesh_rdma_device *device = mesh_alloc_zeroed(sizeof *device);
    atomic_init(&device->refs, 1);
    device->context = context;
    device->pins = pins;
    mesh_fd_own(context->cmd_fd);
    mesh_fd_own(context->async_fd);
    if (set_up(device, error))
        return device;
    mesh_rdma_device_unref(device);
    return NULL;
}

void mesh_rdma_device_unref(struct mesh_rdma_device *device)
{
    if (atomic_fetch_sub(&device->refs, 1) != 1)
        return;
    /* Should any of these fail, closing the context still releases what is left. */
    if (device->scratch_mr)
        ibv_dereg_mr(device->scratch_mr);
    if (device->pd)
        ibv_dealloc_pd(device->pd);
    mesh_fd_disown(device->context->cmd_fd);
    mesh_fd_disown(device->context->async_fd);
    ibv_close_device(device->context);
    if (device->scratch)
        munmap(device->scratch, sizeof *device->scratch);
    free(device);
}
