/* The Hold type, which keeps a tensor's bytes alive and in place. meshrdma/_memory makes these. It
 * is written in C so that no signal handler, finalizer or other thread can come between its steps.
 * The garbage collector does not track it, since a model has thousands of tensors. */
#pragma once

#include "python/types.h"

extern PyType_Spec hold_spec;

extern PyMethodDef hold_functions[];
