#include "python/views.h"

#include "cuda/driver.h"
#include "python/arguments.h"
#include "python/submit_common.h"

/* The fields of a view's tuple. Those from SHAPE on determine its strided descriptor. */
enum {
    REMOTE,
    REMOTE_ORIGIN,
    LOCAL_ORIGIN,
    LOCAL_GPU,
    LOCAL_HOLD,
    SHAPE,
    ITEMSIZE,
    REMOTE_STRIDES,
    LOCAL_STRIDES,
    VIEW_FIELDS,
};

/* The axis, if there is one, whose steps are a list of block indexes. */
struct blocks {
    int axis; /* -1 if there is none */
    uint64_t count;
};

static enum outcome malformed(void)
{
    if (!PyErr_Occurred())
        PyErr_SetString(PyExc_TypeError, "a view is malformed");
    return RAISED;
}

static int64_t integer_at(PyObject *tuple, Py_ssize_t index)
{
    PyObject *item = PyTuple_GetItem(tuple, index);
    return item ? PyLong_AsLongLong(item) : -1;
}

/* Copies (axis, local_blocks, remote_blocks), since the caller may reuse its arrays. */
static enum outcome take_blocks(struct mesh_plan *plan, PyObject *tuple, struct blocks *blocks)
{
    PyObject *arrays[MESH_SIDES];
    if (!PyArg_ParseTuple(tuple, "iOO", &blocks->axis, &arrays[MESH_LOCAL], &arrays[MESH_REMOTE]))
        return RAISED;
    for (int side = 0; side < MESH_SIDES; side++) {
        Py_buffer view;
        if (!view_integers(arrays[side], &view))
            return malformed();
        size_t bytes = (size_t)view.len;
        if (!side) {
            blocks->count = bytes / sizeof *plan->blocks;
            plan->blocks = malloc(MESH_SIDES * bytes + 1);
        }
        bool fits = plan->blocks && bytes == blocks->count * sizeof *plan->blocks;
        if (fits && bytes)
            memcpy(plan->blocks + side * blocks->count, view.buf, bytes);
        PyBuffer_Release(&view);
        if (!plan->blocks)
            PyErr_NoMemory();
        if (!fits)
            return malformed();
    }
    return PLANNED;
}

static enum outcome make_strided(struct submission *work, PyObject *view, struct blocks blocks,
                                 const struct mesh_strided **strided)
{
    struct mesh_plan *plan = &work->transfer->plan;
    PyObject *shape = PyTuple_GetItem(view, SHAPE);
    Py_ssize_t rank = PyTuple_Size(shape);
    if (rank < 0 || rank > MESH_MAX_AXES || blocks.axis >= rank)
        return malformed();
    int64_t itemsize = integer_at(view, ITEMSIZE);
    struct mesh_axis axes[MESH_MAX_AXES];
    for (Py_ssize_t i = 0; i < rank; i++)
        axes[i] = (struct mesh_axis){
            .count = (uint64_t)integer_at(shape, i),
            .strides[MESH_LOCAL] = integer_at(PyTuple_GetItem(view, LOCAL_STRIDES), i),
            .strides[MESH_REMOTE] = integer_at(PyTuple_GetItem(view, REMOTE_STRIDES), i),
        };
    if (PyErr_Occurred())
        return RAISED;
    for (int side = 0; blocks.axis >= 0 && side < MESH_SIDES; side++) {
        axes[blocks.axis].count = blocks.count;
        axes[blocks.axis].blocks[side] = plan->blocks + side * blocks.count;
    }
    *strided = mesh_plan_new_strided(plan, (uint64_t)itemsize, axes, (unsigned)rank, &work->error);
    return *strided ? PLANNED : REFUSED;
}

static bool have_same_layout(PyObject *view, PyObject *other)
{
    for (int field = SHAPE; field < VIEW_FIELDS; field++)
        if (PyObject_RichCompareBool(PyTuple_GetItem(view, field), PyTuple_GetItem(other, field),
                                     Py_EQ) != 1)
            return false;
    return true;
}

static enum outcome add_views(struct submission *work, PyObject *views, struct blocks blocks)
{
    const struct mesh_strided *strided = NULL;
    for (Py_ssize_t i = 0; i < Py_SIZE(views); i++) {
        PyObject *view = PyList_GetItem(views, i);
        if (!PyTuple_CheckExact(view) || Py_SIZE(view) != VIEW_FIELDS)
            return malformed();
        struct mesh_remote *remote;
        enum outcome outcome = select_remote(work, PyTuple_GetItem(view, REMOTE), &remote);
        if (outcome == PLANNED && !(i && have_same_layout(view, PyList_GetItem(views, i - 1))))
            outcome = make_strided(work, view, blocks, &strided);
        if (outcome != PLANNED)
            return outcome == NOT_PLAIN ? malformed() : outcome;
        char *local_origin = PyLong_AsVoidPtr(PyTuple_GetItem(view, LOCAL_ORIGIN));
        int64_t remote_origin = integer_at(view, REMOTE_ORIGIN);
        uint64_t gpu = (uint64_t)integer_at(view, LOCAL_GPU);
        if (PyErr_Occurred() || gpu >= MESH_MAX_GPUS)
            return malformed();
        if (!mesh_plan_add_strided(&work->transfer->plan, &work->engine->context->regions, strided,
                                   local_origin, (unsigned)gpu, remote, remote_origin,
                                   &work->error))
            return REFUSED;
    }
    return PLANNED;
}

/* Arguments: op, views, blocks, result, options...[, is_internal]. */
PyObject *engine_submit_views(EngineObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count < 4 + OPTION_COUNT || !PyList_CheckExact(arguments[1]))
        return wrong_count();
    PyObject *views = arguments[1];
    size_t size = (size_t)Py_SIZE(views);
    struct submission work;
    if (!begin_submission(&work, self, op_from(arguments[0]), size, size, arguments + 4))
        return NULL;
    work.is_internal = count > 4 + OPTION_COUNT && arguments[4 + OPTION_COUNT] == Py_True;
    struct blocks blocks = {-1, 0};
    enum outcome outcome = arguments[2] == Py_None
                               ? PLANNED
                               : take_blocks(&work.transfer->plan, arguments[2], &blocks);
    if (outcome == PLANNED)
        outcome = add_views(&work, views, blocks);
    PyObject *transfer = finish_submission(&work, outcome);
    if (transfer && transfer != Py_None) {
        ((TransferObject *)transfer)->keepalive = Py_NewRef(views);
        ((TransferObject *)transfer)->result = Py_NewRef(arguments[3]);
        PyObject_GC_Track(transfer);
    }
    return transfer;
}

PyObject *find_extremes(PyObject *module, PyObject *array)
{
    Py_buffer view;
    if (!view_integers(array, &view))
        return PyErr_Format(PyExc_TypeError, "expected a flat array of int64");
    long long lowest = 0, highest = -1;
    for (Py_ssize_t i = 0; i < view.shape[0]; i++) {
        long long index = ((const int64_t *)view.buf)[i];
        lowest = MESH_MIN(lowest, index);
        highest = MESH_MAX(highest, index);
    }
    PyBuffer_Release(&view);
    return Py_BuildValue("LL", lowest, highest);
}
