/* The entry point of meshrdma._core, and its few functions that belong to no type. */
#include "python/types.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/cpu_quirks.h"
#include "base/mappings.h"
#include "base/page_locks.h"
#include "python/agent_base.h"
#include "python/arena_buffer.h"
#include "python/cuda.h"
#include "python/engine.h"
#include "python/errors.h"
#include "python/hold.h"
#include "python/keeper.h"
#include "python/lease.h"
#include "python/link.h"
#include "python/messaging.h"
#include "python/peer.h"
#include "python/regions.h"
#include "python/sockets.h"
#include "python/tls.h"
#include "python/transfer.h"
#include "python/views.h"

PyTypeObject *engine_type, *local_region_type, *remote_region_type, *peer_type, *link_type,
    *transfer_type, *arena_buffer_type, *hold_type, *lease_type, *tls_type;
static PyTypeObject *agent_base_type, *keeper_type;

static PyObject *usable_cores(PyObject *module, PyObject *unused)
{
    return PyLong_FromUnsignedLong(mesh_usable_cores());
}

static PyObject *probe_memory(PyObject *module, PyObject *arguments)
{
    unsigned long long address, length;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &length))
        return NULL;
    struct mesh_error error;
    bool writable;
    if (!mesh_memory_probe((void *)(uintptr_t)address, length, &writable, &error))
        return raise_error(&error);
    return PyBool_FromLong(writable);
}

static PyObject *buffer_address(PyObject *module, PyObject *exporter)
{
    Py_buffer view;
    if (PyObject_GetBuffer(exporter, &view, PyBUF_STRIDES))
        return NULL;
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

static PyObject *view_memory(PyObject *module, PyObject *arguments)
{
    unsigned long long address;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "Kn", &address, &length))
        return NULL;
    static char nothing;
    return PyMemoryView_FromMemory(length ? (char *)(uintptr_t)address : &nothing, length,
                                   PyBUF_WRITE);
}

static PyObject *can_map(PyObject *module, PyObject *arguments)
{
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "n", &length))
        return NULL;
    void *memory =
        mmap(NULL, (size_t)length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return PyBool_FromLong(memory != MAP_FAILED && !munmap(memory, (size_t)length));
}

/* A Python that was built for an old libc, such as conda-forge's, lacks os.memfd_create. */
static PyObject *create_memfd(PyObject *module, PyObject *arguments)
{
    const char *label;
    if (!PyArg_ParseTuple(arguments, "s", &label))
        return NULL;
    int fd = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK))
        return PyLong_FromLong(fd);
    PyErr_SetFromErrno(PyExc_OSError);
    if (fd >= 0)
        close(fd);
    return NULL;
}

static PyObject *prefer_huge_pages(PyObject *module, PyObject *arguments)
{
    unsigned long long address, length;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &length))
        return NULL;
    struct mesh_pages pages = mesh_pages_of((void *)(uintptr_t)address, length);
    /* This is only a hint, and may be refused. */
    madvise((void *)pages.start, pages.end - pages.start, MADV_HUGEPAGE);
    Py_RETURN_NONE;
}

static PyObject *audit_page_locks(PyObject *module, PyObject *unused)
{
    MESH_WITHOUT_GIL(mesh_pages_audit());
    Py_RETURN_NONE;
}

static PyObject *punch_hole(PyObject *module, PyObject *arguments)
{
    int fd;
    long long offset, length;
    if (!PyArg_ParseTuple(arguments, "iLL", &fd, &offset, &length))
        return NULL;
    if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

/* libc bypasses the caches only for one long range. Many ranges gain as much from that. */
enum { BEYOND_CACHES = 32 * MESH_MIB, WORTH_A_FENCE = 64 * MESH_KIB };

/* (targets, sources, lengths), each the bytes of an array of 64-bit numbers. */
static PyObject *copy_ranges(PyObject *module, PyObject *arguments)
{
    const char *columns[3];
    Py_ssize_t sizes[3];
    if (!PyArg_ParseTuple(arguments, "y#y#y#", &columns[0], &sizes[0], &columns[1], &sizes[1],
                          &columns[2], &sizes[2]))
        return NULL;
    if (sizes[0] != sizes[1] || sizes[0] != sizes[2] || sizes[0] % sizeof(uint64_t))
        return PyErr_Format(PyExc_ValueError, "the arrays must have one size");
    PyThreadState *thread = PyEval_SaveThread();
    uint64_t total = 0;
    for (Py_ssize_t at = 0; at < sizes[0]; at += sizeof(uint64_t)) {
        uint64_t length;
        memcpy(&length, columns[2] + at, sizeof length);
        total += length;
    }
    for (Py_ssize_t at = 0; at < sizes[0]; at += sizeof(uint64_t)) {
        uint64_t row[3];
        for (int i = 0; i < 3; i++)
            memcpy(&row[i], columns[i] + at, sizeof row[i]);
        char *to = (char *)(uintptr_t)row[0], *from = (char *)(uintptr_t)row[1];
        if (to < from + row[2] && from < to + row[2]) {
            memmove(to, from, row[2]);
        } else if (total >= BEYOND_CACHES && row[2] >= WORTH_A_FENCE) {
            struct mesh_non_temporal writer = {0};
            mesh_non_temporal_write(&writer, to, from, row[2]);
            mesh_non_temporal_flush(&writer);
        } else {
            mesh_copy(to, from, row[2]);
        }
    }
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    MESH_METHOD("copy_ranges", copy_ranges, METH_VARARGS),
    MESH_METHOD("usable_cores", usable_cores, METH_NOARGS),
    MESH_METHOD("probe_memory", probe_memory, METH_VARARGS),
    MESH_METHOD("view_memory", view_memory, METH_VARARGS),
    MESH_METHOD("can_map", can_map, METH_VARARGS),
    MESH_METHOD("create_memfd", create_memfd, METH_VARARGS),
    MESH_METHOD("prefer_huge_pages", prefer_huge_pages, METH_VARARGS),
    MESH_METHOD("audit_page_locks", audit_page_locks, METH_NOARGS),
    MESH_METHOD("punch_hole", punch_hole, METH_VARARGS),
    MESH_METHOD("extremes", find_extremes, METH_O),
    MESH_METHOD("buffer_address", buffer_address, METH_O),
    {0},
};

static bool add_constants(PyObject *module)
{
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"READ", MESH_READ},
        {"WRITE", MESH_WRITE},
        {"EVENT_MESSAGE", MESH_EVENT_MESSAGE},
        {"EVENT_LINK_DOWN", MESH_EVENT_LINK_DOWN},
        {"EVENT_RELEASED", MESH_EVENT_RELEASED},
        {"EVENT_REVOKED", MESH_EVENT_REVOKED},
        {"EVENT_PARKED", MESH_EVENT_PARKED},
        {"EVENT_INBOX_FULL", MESH_EVENT_INBOX_FULL},
        {"EVENT_DONE", MESH_EVENT_DONE},
        {"NOTIFICATION", MESH_AM_NOTIFICATION},
        {"IMMEDIATE", MESH_AM_IMMEDIATE},
        {"MESSAGE", MESH_AM_MESSAGE},
        {"RNDV_FIN", MESH_AM_RNDV_FIN},
        {"RNDV_CANCEL", MESH_AM_RNDV_CANCEL},
        {"MAX_PAYLOAD", MESH_MAX_PAYLOAD},
        {"MAX_THREADS", MESH_MAX_PROGRESS_THREADS},
    };
    for (size_t i = 0; i < MESH_COUNT(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
            return false;
    return true;
}

static bool add_api(PyObject *module)
{
    static struct mesh_python_api api = {raise_error, peer_of, link_of, wrap_link, take_tls};
    PyObject *capsule = PyCapsule_New(&api, MESH_API_CAPSULE, NULL);
    bool added = !PyModule_AddObjectRef(module, "_api", capsule);
    Py_XDECREF(capsule);
    return added;
}

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "meshrdma._core",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && import_errors() && add_constants(module) && add_api(module) &&
        !PyModule_AddFunctions(module, cuda_functions) &&
        !PyModule_AddFunctions(module, hold_functions) &&
        !PyModule_AddFunctions(module, tls_functions) &&
        !PyModule_AddFunctions(module, socket_functions) && add_notification_type(module) &&
        mesh_python_add_type(module, &engine_spec, &engine_type) &&
        mesh_python_add_type(module, &agent_base_spec, &agent_base_type) &&
        mesh_python_add_type(module, &local_region_spec, &local_region_type) &&
        mesh_python_add_type(module, &remote_region_spec, &remote_region_type) &&
        mesh_python_add_type(module, &arena_buffer_spec, &arena_buffer_type) &&
        mesh_python_add_type(module, &hold_spec, &hold_type) &&
        mesh_python_add_type(module, &keeper_spec, &keeper_type) &&
        mesh_python_add_type(module, &lease_spec, &lease_type) &&
        mesh_python_add_type(module, &peer_spec, &peer_type) &&
        mesh_python_add_type(module, &tls_spec, &tls_type) &&
        mesh_python_add_type(module, &link_spec, &link_type) &&
        mesh_python_add_type(module, &transfer_spec, &transfer_type))
        return module;
    Py_XDECREF(module);
    return NULL;
}
