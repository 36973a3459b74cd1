#include "python/cuda.h"

#include "cuda/copier.h"
#include "cuda/event.h"
#include "python/errors.h"

#define EVENTS_CAPSULE "meshrdma.cuda_events"

static PyObject *locate_gpu(PyObject *module, PyObject *arguments)
{
    unsigned long long address, length;
    unsigned gpu;
    struct mesh_error error;
    if (!PyArg_ParseTuple(arguments, "KK", &address, &length))
        return NULL;
    return mesh_gpu_locate((char *)(uintptr_t)address, length, &gpu, &error)
               ? PyLong_FromUnsignedLong(gpu)
               : raise_error(&error);
}

static PyObject *is_cuda_in_process(PyObject *module, PyObject *unused)
{
    return PyBool_FromLong(mesh_cuda_is_in_process());
}

static PyObject *describe_gpu(PyObject *module, PyObject *arguments)
{
    unsigned gpu;
    struct mesh_gpu facts;
    struct mesh_error error;
    bool ok;
    if (!PyArg_ParseTuple(arguments, "I", &gpu))
        return NULL;
    MESH_WITHOUT_GIL(ok = mesh_gpu_describe(gpu, &facts, &error));
    return ok ? Py_BuildValue("NsNNN", mesh_python_text(facts.name), facts.bus_id,
                              PyBool_FromLong(facts.has_dma_buf),
                              PyBool_FromLong(facts.orders_writes || facts.can_flush_writes),
                              PyBool_FromLong(mesh_cuda.cuMemcpyBatchAsync != NULL))
              : raise_error(&error);
}

static PyObject *allocate_on_gpu(PyObject *module, PyObject *arguments)
{
    unsigned gpu;
    unsigned long long bytes;
    cu_pointer address;
    struct mesh_error error;
    if (!PyArg_ParseTuple(arguments, "IK", &gpu, &bytes))
        return NULL;
    if (!mesh_gpu_push(gpu, &error))
        return raise_error(&error);
    bool ok;
    MESH_WITHOUT_GIL(ok = MESH_CUDA(&error, cuMemAlloc_v2, &address, bytes));
    mesh_cuda_pop();
    return ok ? PyLong_FromUnsignedLongLong(address) : raise_error(&error);
}

static PyObject *free_on_gpu(PyObject *module, PyObject *arguments)
{
    unsigned gpu;
    cu_pointer address;
    struct mesh_error error;
    if (!PyArg_ParseTuple(arguments, "IK", &gpu, &address))
        return NULL;
    if (!mesh_gpu_push(gpu, &error))
        return raise_error(&error);
    bool ok;
    MESH_WITHOUT_GIL(ok = MESH_CUDA(&error, cuMemFree_v2, address));
    mesh_cuda_pop();
    return ok ? Py_NewRef(Py_None) : raise_error(&error);
}

static bool copy_strided(const struct mesh_strided *strided, char *target, unsigned target_gpu,
                         const char *source, unsigned source_gpu, struct mesh_error *error)
{
    struct mesh_copier *copier = mesh_copier_acquire();
    for (uint64_t piece = 0; piece * strided->length < strided->bytes;) {
        struct mesh_stride_run stride_run =
            strided->rank ? mesh_strided_run_at(strided, piece, strided->bytes)
                          : (struct mesh_stride_run){.length = strided->length, .count = 1};
        for (int64_t i = 0; i < (int64_t)stride_run.count; i++)
            mesh_copier_add(
                copier, target_gpu,
                target + stride_run.offsets[MESH_LOCAL] + i * stride_run.strides[MESH_LOCAL],
                source_gpu,
                source + stride_run.offsets[MESH_REMOTE] + i * stride_run.strides[MESH_REMOTE],
                stride_run.length);
        piece += stride_run.count;
    }
    return mesh_copier_release(copier, error);
}

/* Arguments: target, target_gpu, source, source_gpu, itemsize, and a list of (count, target stride,
 * source stride). */
static PyObject *copy_with_gpu(PyObject *module, PyObject *arguments)
{
    unsigned long long target, source, itemsize;
    unsigned target_gpu, source_gpu, rank = 0;
    PyObject *list;
    struct mesh_axis axes[MESH_MAX_AXES] = {0};
    if (!PyArg_ParseTuple(arguments, "KIKIKO!", &target, &target_gpu, &source, &source_gpu,
                          &itemsize, &PyList_Type, &list))
        return NULL;
    for (; rank < MESH_MIN(PyList_Size(list), MESH_MAX_AXES); rank++)
        if (!PyArg_ParseTuple(PyList_GetItem(list, rank), "KLL", &axes[rank].count,
                              &axes[rank].strides[MESH_LOCAL], &axes[rank].strides[MESH_REMOTE]))
            return NULL;
    struct mesh_error error;
    struct mesh_strided *strided = mesh_strided_new(itemsize, axes, rank, &error);
    bool ok = strided;
    if (ok)
        MESH_WITHOUT_GIL(ok = copy_strided(strided, (char *)(uintptr_t)target, target_gpu,
                                           (char *)(uintptr_t)source, source_gpu, &error));
    free(strided);
    return ok ? Py_NewRef(Py_None) : raise_error(&error);
}

/* Turns a `stream` argument into CUDA handles. Python sets it once, as it imports meshrdma. */
static PyObject *stream_resolver;

static PyObject *set_stream_resolver(PyObject *module, PyObject *function)
{
    Py_XDECREF(stream_resolver);
    stream_resolver = Py_NewRef(function);
    Py_RETURN_NONE;
}

bool record_on_streams(PyObject *stream, uint32_t gpus, struct mesh_cuda_event **cuda_events)
{
    PyObject *list = PyObject_CallFunction(stream_resolver, "OI", stream, gpus);
    bool ok = list;
    for (Py_ssize_t i = 0; ok && i < PyList_Size(list); i++) {
        unsigned long long handle;
        unsigned gpu;
        struct mesh_error error;
        ok = PyArg_ParseTuple(PyList_GetItem(list, i), "KI", &handle, &gpu) &&
             (mesh_cuda_event_record(cuda_events, (uintptr_t)handle, gpu, &error) ||
              raise_error(&error));
    }
    Py_XDECREF(list);
    if (!ok) {
        mesh_cuda_event_free(*cuda_events);
        *cuda_events = NULL;
    }
    return ok;
}

static void free_events(PyObject *capsule)
{
    struct mesh_cuda_event **cuda_events = PyCapsule_GetPointer(capsule, EVENTS_CAPSULE);
    mesh_cuda_event_free(*cuda_events);
    free(cuda_events);
}

static PyObject *record_events(PyObject *module, PyObject *arguments)
{
    PyObject *stream;
    unsigned gpus;
    struct mesh_cuda_event *cuda_events = NULL;
    if (!PyArg_ParseTuple(arguments, "OI", &stream, &gpus) ||
        !record_on_streams(stream, gpus, &cuda_events))
        return NULL;
    return cuda_events ? PyCapsule_New(mesh_alloc_copy(&cuda_events, sizeof cuda_events),
                                       EVENTS_CAPSULE, free_events)
                       : Py_NewRef(Py_None);
}

static PyObject *query_events(PyObject *module, PyObject *capsule)
{
    struct mesh_error error;
    struct mesh_cuda_event **cuda_events = PyCapsule_GetPointer(capsule, EVENTS_CAPSULE);
    if (!cuda_events)
        return NULL;
    return mesh_cuda_event_poll(cuda_events, &error) ? PyBool_FromLong(!*cuda_events)
                                                     : raise_error(&error);
}

PyMethodDef cuda_functions[] = {
    MESH_METHOD("is_cuda_in_process", is_cuda_in_process, METH_NOARGS),
    MESH_METHOD("locate_gpu", locate_gpu, METH_VARARGS),
    MESH_METHOD("describe_gpu", describe_gpu, METH_VARARGS),
    MESH_METHOD("allocate_on_gpu", allocate_on_gpu, METH_VARARGS),
    MESH_METHOD("free_on_gpu", free_on_gpu, METH_VARARGS),
    MESH_METHOD("copy_with_gpu", copy_with_gpu, METH_VARARGS),
    MESH_METHOD("set_stream_resolver", set_stream_resolver, METH_O),
    MESH_METHOD("record_events", record_events, METH_VARARGS),
    MESH_METHOD("query_events", query_events, METH_O),
    {0},
};
