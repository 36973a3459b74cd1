/* The Notification type, and the Engine and Transfer methods that send and receive active messages.
 */
#pragma once

#include "python/types.h"

bool add_notification_type(PyObject *module);
/* Returns the result of the receive that got this message. */
PyObject *result_of_am(const struct mesh_am *am);
PyObject *engine_post(EngineObject *self, PyObject *arguments);
PyObject *engine_notify(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);
PyObject *engine_next_notification(EngineObject *self, PyObject *deadline);
PyObject *engine_receive(EngineObject *self, PyObject *arguments);
PyObject *engine_poll_notifications(EngineObject *self, PyObject *unused);
PyObject *engine_has_receives(EngineObject *self, PyObject *arguments);
PyObject *engine_fail_receives(EngineObject *self, PyObject *arguments);
PyObject *engine_unread(EngineObject *self, PyObject *unused);
PyObject *transfer_rts(TransferObject *self, void *unused);
PyObject *transfer_fetch_rts(TransferObject *self, PyObject *unused);
PyObject *transfer_end_claim(TransferObject *self, PyObject *gives_back);
PyObject *transfer_pass_claim(TransferObject *self, PyObject *unused);
