/* The extension module meshrdma._transports._tcp. */
#include "python/api.h"

#include "link/peer.h"
#include "transports/tcp/tcp.h"

static const struct mesh_python_api *api;

static bool add_sockets(struct mesh_link *link, PyObject *pair)
{
    struct mesh_tcp_socket outbound = {0}, inbound = {0};
    PyObject *sessions[2];
    struct mesh_error error;
    if (!PyArg_ParseTuple(pair, "(iO)(iO)", &outbound.fd, &sessions[0], &inbound.fd,
                          &sessions[1]) ||
        !api->take_tls(sessions[0], &outbound.tls) || !api->take_tls(sessions[1], &inbound.tls)) {
        mesh_tls_free(outbound.tls);
        return false;
    }
    return mesh_tcp_add_sockets(link, outbound, inbound, &error) || api->raise(&error);
}

static PyObject *open_link(PyObject *module, PyObject *arguments)
{
    PyObject *owner, *pairs;
    struct mesh_peer *peer;
    if (!PyArg_ParseTuple(arguments, "OO!", &owner, &PyList_Type, &pairs) ||
        !(peer = api->peer_of(owner)))
        return NULL;
    Py_ssize_t count = PyList_Size(pairs);
    if (count < 1 || 2 * count > MESH_MAX_LANES)
        return PyErr_Format(PyExc_ValueError, "a link cannot have %zd pairs of sockets", count);
    struct mesh_link *link = mesh_tcp_link_new(peer);
    PyObject *result = api->wrap_link(link);
    for (Py_ssize_t i = 0; result && i < count; i++)
        if (!add_sockets(link, PyList_GetItem(pairs, i)))
            Py_CLEAR(result);
    if (result && count == 1) /* The only pair carries the large transfers too. */
        link->lanes[0]->queues |= 1u << MESH_QUEUE_BULK;
    return result;
}

PyMODINIT_FUNC PyInit__tcp(void)
{
    static PyMethodDef functions[] = {MESH_METHOD("open_link", open_link, METH_VARARGS), {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "meshrdma._transports._tcp",
                                     .m_size = -1, .m_methods = functions};
    return (api = mesh_python_import_api()) ? PyModule_Create(&definition) : NULL;
}
