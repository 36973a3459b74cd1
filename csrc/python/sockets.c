#include "python/sockets.h"

#include <dirent.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/fork.h"
#include "python/tls.h"
#include "tls/session.h"

static PyObject *raise_socket_error(ssize_t result)
{
    int code = (int)-result;
    PyObject *arguments = Py_BuildValue("is", code, mesh_socket_reason(code));
    if (arguments)
        PyErr_SetObject(PyExc_OSError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

/* The descriptor is read under the GIL, so another thread cannot close it before the call. */
static int to_descriptor(PyObject *socket, void *fd)
{
    return (*(int *)fd = PyObject_AsFileDescriptor(socket)) >= 0;
}

/* Arguments: socket, its TlsSession or None, bytes. */
static PyObject *send_now(PyObject *module, PyObject *arguments)
{
    int fd;
    struct mesh_tls *tls;
    char *bytes;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "O&O&y#", to_descriptor, &fd, to_tls, &tls, &bytes, &length))
        return NULL;
    ssize_t sent = mesh_stream_send(tls, fd, &(struct iovec){bytes, (size_t)length}, 1, 0);
    return sent < 0 ? raise_socket_error(sent) : PyLong_FromSsize_t(sent);
}

/* Arguments: socket, its TlsSession or None, the most bytes to take. */
static PyObject *receive_now(PyObject *module, PyObject *arguments)
{
    int fd;
    struct mesh_tls *tls;
    unsigned most;
    char bytes[4096];
    if (!PyArg_ParseTuple(arguments, "O&O&I", to_descriptor, &fd, to_tls, &tls, &most))
        return NULL;
    struct iovec room = {bytes, most < sizeof bytes ? most : sizeof bytes};
    ssize_t got = mesh_stream_receive(tls, fd, &room, 1);
    return got < 0 ? raise_socket_error(got) : PyBytes_FromStringAndSize(bytes, got);
}

/* Arguments: socket, its TlsSession or None. */
static PyObject *shake_hands_now(PyObject *module, PyObject *arguments)
{
    int fd;
    struct mesh_tls *tls;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_descriptor, &fd, to_tls, &tls))
        return NULL;
    int result = tls ? mesh_tls_handshake(tls, fd) : 1;
    return result < 0 ? raise_socket_error(result) : PyBool_FromLong(result);
}

static PyObject *is_readable(PyObject *module, PyObject *socket)
{
    struct pollfd wanted = {.events = POLLIN};
    if (!to_descriptor(socket, &wanted.fd))
        return NULL;
    return PyBool_FromLong(poll(&wanted, 1, 0) == 1);
}

static PyObject *count_own_descriptors(PyObject *module, PyObject *unused)
{
    return PyLong_FromLong(mesh_fd_owned_count());
}

static PyObject *count_open_descriptors(PyObject *module, PyObject *unused)
{
    static const char path[] = "/proc/self/fd";
    struct stat status;
    if (!stat(path, &status) && status.st_size) /* Since Linux 6.2 the size is the count. */
        return PyLong_FromLongLong(status.st_size);
    DIR *folder = opendir(path);
    if (!folder) {
        struct rlimit limit;
        if (errno == EMFILE && !getrlimit(RLIMIT_NOFILE, &limit))
            return PyLong_FromUnsignedLongLong(limit.rlim_cur);
        return count_own_descriptors(module, NULL); /* Without /proc, only these are known. */
    }
    long count = -1; /* One of the descriptors is the folder's. */
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return PyLong_FromLong(count);
}

PyMethodDef socket_functions[] = {
    MESH_METHOD("count_own_descriptors", count_own_descriptors, METH_NOARGS),
    MESH_METHOD("count_open_descriptors", count_open_descriptors, METH_NOARGS),
    MESH_METHOD("send_now", send_now, METH_VARARGS),
    MESH_METHOD("receive_now", receive_now, METH_VARARGS),
    MESH_METHOD("shake_hands_now", shake_hands_now, METH_VARARGS),
    MESH_METHOD("is_readable", is_readable, METH_O),
    {0},
};
