#include "transports/shm/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fork.h"
#include "memory/region.h"

int mesh_shared_create(const char *label, uint64_t length, struct mesh_error *error)
{
    int fd = mesh_fd_own(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0 || ftruncate(fd, (off_t)length) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)) {
        mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "creating shared memory", errno);
        mesh_fd_close(&fd);
    }
    return fd;
}

void *mesh_shared_map(int fd, uint64_t offset, uint64_t length, bool writable,
                      struct mesh_error *error)
{
    struct stat file;
    if (fstat(fd, &file) || !mesh_range_fits(offset, length, (uint64_t)file.st_size)) {
        mesh_fail(error, MESH_TRANSPORT_UNAVAILABLE, "the shared memory is smaller than announced");
        return NULL;
    }
    void *memory =
        mmap(NULL, length, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, (off_t)offset);
    if (memory == MAP_FAILED) {
        mesh_fail_call(error, MESH_TRANSPORT_UNAVAILABLE, "mapping shared memory", errno);
        return NULL;
    }
    /* This is only a hint: a child never uses the mapping. */
    madvise(memory, length, MADV_DONTFORK);
    return memory;
}
