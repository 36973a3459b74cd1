#include "python/submit.h"

#include "python/arguments.h"
#include "python/regions.h"
#include "python/submit_common.h"

static enum outcome note_handles(struct submission *work, PyObject *local, PyObject *remote)
{
    if (work->handle_count == 1) {
        struct handles *all = reallocarray(NULL, work->handle_capacity, sizeof *all);
        if (!all) {
            PyErr_NoMemory();
            return RAISED;
        }
        all[0] = work->first_handles;
        work->handles = all;
    }
    work->handles[work->handle_count++] = (struct handles){local, remote};
    work->has_tensors |= ((LocalRegionObject *)local)->tensor != NULL;
    return PLANNED;
}

static enum outcome select_pair(struct submission *work, PyObject *local, PyObject *remote)
{
    if (!local || !Py_IS_TYPE(local, local_region_type) ||
        ((LocalRegionObject *)local)->context != work->engine->context)
        return NOT_PLAIN;
    struct mesh_remote *there;
    enum outcome outcome = select_remote(work, remote, &there);
    if (outcome != PLANNED)
        return outcome;
    struct mesh_region *here = ((LocalRegionObject *)local)->region;
    struct mesh_plan *plan = &work->transfer->plan;
    size_t known = plan->pair_count;
    if (!mesh_plan_select(plan, here, there, &work->error))
        return REFUSED;
    return plan->pair_count > known ? note_handles(work, local, remote) : PLANNED;
}

/* A number too large for 64 bits becomes one that is just as far out of bounds. */
static bool read_integer(PyObject *number, int64_t *value)
{
    if (!PyLong_CheckExact(number))
        return false;
    int overflow;
    *value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow)
        *value = overflow > 0 ? INT64_MAX : INT64_MIN;
    return true;
}

static PyObject *look_up(PyObject *table, PyObject *name)
{
    return table && PyUnicode_CheckExact(name) ? PyDict_GetItem(table, name) : NULL;
}

static enum outcome add_assignment(struct submission *work, PyObject *alias, PyObject *assignment,
                                   size_t index)
{
    Py_ssize_t size = PyTuple_CheckExact(assignment) ? Py_SIZE(assignment) : 0;
    int64_t first_offset, second_offset, length;
    if ((size != 4 && size != 5) ||
        !read_integer(PyTuple_GetItem(assignment, size - 3), &first_offset) ||
        !read_integer(PyTuple_GetItem(assignment, size - 2), &second_offset) ||
        !read_integer(PyTuple_GetItem(assignment, size - 1), &length))
        return NOT_PLAIN;

    PyObject *local = PyTuple_GetItem(assignment, 0);
    PyObject *remote = PyTuple_GetItem(assignment, size - 4);
    bool by_name = PyUnicode_CheckExact(local);
    if (by_name) {
        local = look_up(work->engine->locals, local);
        remote = look_up(look_up(work->engine->remotes, alias), remote);
        if (remote && !atomic_load(&((RemoteRegionObject *)remote)->remote->is_current))
            return NOT_PLAIN;
    } else if (Py_IS_TYPE(remote, remote_region_type)) {
        PyObject *owner = ((RemoteRegionObject *)remote)->alias;
        if (owner != alias && PyUnicode_Compare(owner, alias))
            return NOT_PLAIN;
    }
    enum outcome outcome = select_pair(work, local, remote);
    if (outcome != PLANNED)
        return outcome;
    /* In an assignment by name the local offset comes first, and by handle the remote one does. */
    return mesh_plan_add(&work->transfer->plan, index, 1, by_name ? &first_offset : &second_offset,
                         by_name ? &second_offset : &first_offset, &length, 0, &work->error)
               ? PLANNED
               : REFUSED;
}

PyObject *submit_assignments(EngineObject *engine, enum mesh_op op, PyObject *alias,
                             PyObject *assignments, PyObject *const *options)
{
    bool is_list = PyList_CheckExact(assignments);
    if (!PyUnicode_CheckExact(alias) || (!is_list && !PyTuple_CheckExact(assignments)))
        Py_RETURN_NONE;
    Py_ssize_t size = Py_SIZE(assignments);
    struct submission work;
    if (!begin_submission(&work, engine, op, (size_t)size, (size_t)size, options))
        return NULL;
    work.recipient = alias;
    enum outcome outcome = PLANNED;
    for (Py_ssize_t i = 0; i < size && outcome == PLANNED; i++)
        outcome = add_assignment(
            &work, alias, (is_list ? PyList_GetItem : PyTuple_GetItem)(assignments, i), (size_t)i);
    return finish_submission(&work, outcome);
}

/* Arguments: op, alias, assignments, options... */
PyObject *engine_submit(EngineObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 3 + OPTION_COUNT)
        return wrong_count();
    return submit_assignments(self, op_from(arguments[0]), arguments[1], arguments[2],
                              arguments + 3);
}

/* Arguments: op, local, remote, local_offsets, remote_offsets, lengths, options... */
PyObject *engine_submit_arrays(EngineObject *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 6 + OPTION_COUNT)
        return wrong_count();
    int64_t common_length;
    int array_count = read_integer(arguments[5], &common_length) ? 2 : 3, viewed = 0;
    Py_buffer views[3];
    while (viewed < array_count && view_integers(arguments[3 + viewed], &views[viewed]))
        viewed++;

    PyObject *result = NULL;
    struct submission work;
    if (viewed < array_count || views[1].len != views[0].len ||
        views[viewed - 1].len != views[0].len) {
        result = Py_NewRef(Py_None);
    } else if (begin_submission(&work, self, op_from(arguments[0]), (size_t)views[0].shape[0], 1,
                                arguments + 6)) {
        enum outcome outcome = select_pair(&work, arguments[1], arguments[2]);
        if (outcome == PLANNED &&
            !mesh_plan_add(&work.transfer->plan, 0, (size_t)views[0].shape[0], views[0].buf,
                           views[1].buf, viewed == 3 ? views[2].buf : &common_length, viewed == 3,
                           &work.error))
            outcome = REFUSED;
        result = finish_submission(&work, outcome);
    }
    while (viewed)
        PyBuffer_Release(&views[--viewed]);
    return result;
}
