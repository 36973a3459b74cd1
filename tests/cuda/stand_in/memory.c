/* The allocations, pointer attributes and IPC handles of the stand-in driver. */
#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "stand_in.h"

#define CAPACITY (UINT64_C(1) << 40)
#define MAPPING_BYTES (UINT64_C(2) << 20) /* Remappable memory consists of mappings this large. */

/* Without the device bit, `base` is the address of a host mapping. That holds the bytes, or is a
 * placeholder if the allocation was imported by IPC. */
struct allocation {
    CUdeviceptr base;
    size_t length;
    int device;
    pid_t owner; /* the exporting process, or 0 if it is not imported */
    CUdeviceptr owners_base;
    unsigned opens;
    unsigned id;
    /* Once any mapping has been replaced, this has an id for each, or 0 where there is a hole. */
    unsigned *mapping_ids;
    int importer; /* the device whose context has opened it */
    struct allocation *next_import;
};

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static void *tree;
static struct allocation *imports;
static unsigned last_id;

static char *host_of(CUdeviceptr address)
{
    return (char *)(address & ~DEVICE_BIT);
}

static int compare(const void *left, const void *right)
{
    const struct allocation *one = left, *other = right;
    return one->base + one->length <= other->base ? -1 : other->base + other->length <= one->base;
}

static struct allocation *find_locked(CUdeviceptr address)
{
    void **node = tfind(&(struct allocation){.base = address, .length = 1}, &tree, compare);
    return node ? *node : NULL;
}

/* Returns a copy of the allocation that holds the address, with the id of the address's mapping.
 * Its length is 0 if the address has no memory. */
static struct allocation find(CUdeviceptr address)
{
    pthread_rwlock_rdlock(&lock);
    struct allocation *found = find_locked(address);
    struct allocation copy = found ? *found : (struct allocation){0};
    if (copy.mapping_ids)
        copy.id = copy.mapping_ids[(address - copy.base) / MAPPING_BYTES];
    pthread_rwlock_unlock(&lock);
    return copy.id ? copy : (struct allocation){0};
}

int device_of(CUdeviceptr address)
{
    struct allocation found = find(address);
    return found.length ? found.device : -1;
}

static struct allocation *add_locked(size_t length, int protection)
{
    void *memory = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    struct allocation *made = malloc(sizeof *made);
    *made = (struct allocation){.base = (uintptr_t)memory | DEVICE_BIT,
                                .length = length,
                                .device = current_context()->device,
                                .id = ++last_id,
                                .opens = 1};
    tsearch(made, &tree, compare);
    return made;
}

static CUresult drop(CUdeviceptr base, bool is_import, _Atomic uint64_t *count)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(is_safe(NULL, NULL), STREAM_CAPTURE_UNSUPPORTED);
    pthread_rwlock_wrlock(&lock);
    struct allocation *found = find_locked(base);
    bool is_valid = found && found->base == base && !!found->owner == is_import;
    if (is_valid && !--found->opens) {
        for (struct allocation **link = &imports; *link; link = &(*link)->next_import)
            if (*link == found) {
                *link = found->next_import;
                break;
            }
        tdelete(found, &tree, compare);
        munmap(host_of(base), found->length);
        free(found->mapping_ids);
        free(found);
        --*count;
    }
    pthread_rwlock_unlock(&lock);
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

bool is_reachable(CUdeviceptr address, size_t length)
{
    if (!(address & DEVICE_BIT))
        return address;
    struct allocation found = find(address);
    bool is_mapped = found.length && length <= found.length - (address - found.base);
    for (CUdeviceptr at = found.base; is_mapped && found.mapping_ids && at < address + length;
         at += MAPPING_BYTES)
        is_mapped = at < address || find(at).length;
    return is_mapped;
}

CUresult copy_now(CUdeviceptr target, CUdeviceptr source, size_t length)
{
    REQUIRE(is_reachable(target, length) && is_reachable(source, length), ILLEGAL_ADDRESS);
    struct allocation to = find(target), from = find(source);
    struct iovec into = {host_of(to.owner ? to.owners_base + (target - to.base) : target), length};
    struct iovec out = {host_of(from.owner ? from.owners_base + (source - from.base) : source),
                        length};
    if (!to.owner && !from.owner) {
        memcpy(into.iov_base, out.iov_base, length);
        return CUDA_SUCCESS;
    }
    ssize_t moved = to.owner ? process_vm_writev(to.owner, &out, 1, &into, 1, 0)
                             : process_vm_readv(from.owner, &into, 1, &out, 1, 0);
    /* A real import outlives its exporter, so the driver gives no sign of a death. */
    REQUIRE(moved == (ssize_t)length || (moved < 0 && errno == ESRCH), ILLEGAL_ADDRESS);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t length)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(length, INVALID_VALUE);
    REQUIRE(is_safe(NULL, NULL), STREAM_CAPTURE_UNSUPPORTED);
    pthread_rwlock_wrlock(&lock);
    struct allocation *made = length < CAPACITY ? add_locked(length, PROT_READ | PROT_WRITE) : NULL;
    pthread_rwlock_unlock(&lock);
    REQUIRE(made, OUT_OF_MEMORY);
    *address = made->base;
    stand_in_counters.allocations++;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address)
{
    return drop(address, false, &stand_in_counters.allocations);
}

static bool replace_locked(struct allocation *found, size_t offset, size_t length, int protection)
{
    if (offset % MAPPING_BYTES || offset + length > found->length ||
        (length % MAPPING_BYTES && offset + length != found->length) ||
        mmap(host_of(found->base + offset), length, protection,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
        return false;
    if (!found->mapping_ids) {
        size_t count = howmany(found->length, MAPPING_BYTES);
        found->mapping_ids = calloc(count, sizeof *found->mapping_ids);
        while (count--)
            found->mapping_ids[count] = found->id;
    }
    for (size_t at = offset; at < offset + length; at += MAPPING_BYTES)
        found->mapping_ids[at / MAPPING_BYTES] = protection == PROT_NONE ? 0 : ++last_id;
    return true;
}

/* These two stand for cuMemUnmap and cuMemMap, and take whole mappings. The addresses stay and get
 * new pages, while a NIC keeps the pages that it has pinned. */
static CUresult replace_pages(CUdeviceptr address, size_t length, int protection)
{
    REQUIRE(stand_in_settings.is_remappable, INVALID_VALUE);
    pthread_rwlock_wrlock(&lock);
    struct allocation *found = find_locked(address);
    bool is_replaced = found && replace_locked(found, address - found->base, length, protection);
    pthread_rwlock_unlock(&lock);
    return is_replaced ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult stand_in_unmap(CUdeviceptr address, size_t length)
{
    return replace_pages(address, length, PROT_NONE);
}

CUresult stand_in_map(CUdeviceptr address, size_t length)
{
    return replace_pages(address, length, PROT_READ | PROT_WRITE);
}

CUresult cuMemHostAlloc(void **memory, size_t length, unsigned flags)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(flags == CU_MEMHOSTALLOC_PORTABLE, INVALID_VALUE);
    REQUIRE(is_safe(NULL, NULL), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stand_in_settings.cannot_pin && (*memory = malloc(length)), OUT_OF_MEMORY);
    stand_in_counters.pinned_bytes += length;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *length, CUdeviceptr address)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    struct allocation found = find(address);
    REQUIRE(found.length, NOT_FOUND);
    *base = found.base;
    *length = found.length;
    if (stand_in_settings.is_remappable) { /* The driver gives the mapping, not the reservation. */
        size_t skipped = (address - found.base) / MAPPING_BYTES * MAPPING_BYTES;
        *base += skipped;
        *length = MIN(found.length - skipped, MAPPING_BYTES);
    }
    return CUDA_SUCCESS;
}

/* Memory that the driver does not know is no error, and gets null values. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address)
{
    struct allocation found = find(address);
    uint64_t host = stand_in_settings.registered_host;
    CUmemorytype other_type = host && address - host < 1 << 20 ? CU_MEMORYTYPE_HOST : 0;
    found.id = other_type ? host : found.id;
    stand_in_counters.pointer_queries++;
    for (unsigned i = 0; i < count; i++)
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = found.length ? CU_MEMORYTYPE_DEVICE : other_type;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)values[i] = found.length ? found.device : CU_DEVICE_INVALID;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(unsigned *)values[i] = found.length && stand_in_settings.is_managed;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
            *(unsigned *)values[i] = found.length && !stand_in_settings.is_remappable;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_MAPPED)
            *(bool *)values[i] = found.length;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID)
            *(unsigned long long *)values[i] = found.id;
#ifndef OLD_DRIVER
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID)
            *(unsigned long long *)values[i] = found.id;
#endif
        else
            return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr address)
{
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && find(address).length, INVALID_VALUE);
    REQUIRE(!stand_in_settings.is_remappable, NOT_SUPPORTED);
    stand_in_counters.sync_memops_calls += *(const unsigned *)value;
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base)
{
    REQUIRE(current_context(), INVALID_CONTEXT);
    struct allocation found = find(base);
    REQUIRE(found.base == base && !found.owner && !stand_in_settings.is_remappable, INVALID_VALUE);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* for Yama; without it this fails harmlessly */
    found.owner = getpid();
    _Static_assert(sizeof found <= sizeof *handle, "a handle holds an entry");
    memcpy(handle, &found, sizeof found);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    struct allocation theirs;
    memcpy(&theirs, &handle, sizeof theirs);
    REQUIRE(current_context() && theirs.owner != getpid(), INVALID_CONTEXT);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    REQUIRE(is_safe(NULL, NULL), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(enable_peer(theirs.device), PEER_ACCESS_UNSUPPORTED);
    pthread_rwlock_wrlock(&lock);
    struct allocation *import = imports;
    while (import &&
           (import->owner != theirs.owner || import->owners_base != theirs.base ||
            import->length != theirs.length || import->importer != current_context()->device))
        import = import->next_import;
    if (import) {
        import->opens++;
    } else if ((import = add_locked(theirs.length, PROT_NONE))) {
        import->importer = current_context()->device;
        import->device = theirs.device;
        import->owner = theirs.owner;
        import->owners_base = theirs.base;
        import->next_import = imports;
        imports = import;
        stand_in_counters.imports++;
    }
    *address = import ? import->base : 0;
    pthread_rwlock_unlock(&lock);
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    stand_in_counters.stalled_ipc_closes++;
    while (stand_in_settings.stalls_ipc_closes)
        usleep(100);
    stand_in_counters.stalled_ipc_closes--;
    return drop(address, true, &stand_in_counters.imports);
}

#ifndef OLD_DRIVER
/* The returned file holds the address range, which gpudirect.c reads. */
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t length,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(stand_in_settings.has_dma_buf, NOT_SUPPORTED);
    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags, INVALID_VALUE);
    REQUIRE(length && address % page == 0 && length % page == 0, INVALID_VALUE);
    REQUIRE(is_reachable(address, length - page + 1), INVALID_VALUE);
    stand_in_counters.stalled_exports++;
    while (stand_in_settings.stalls_exports)
        usleep(100);
    stand_in_counters.stalled_exports--;
    int fd = *(int *)handle = memfd_create("dma-buf", MFD_CLOEXEC);
    stand_in_counters.exports++;
    uint64_t range[] = {address, length};
    REQUIRE(write(fd, range, sizeof range) == sizeof range, OPERATING_SYSTEM);
    return CUDA_SUCCESS;
}
#endif
