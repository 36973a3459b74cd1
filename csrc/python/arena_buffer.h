/* A mapped range of the agent's arena, as a Python buffer. Python's own mmap would cost a file
 * descriptor for each range. */
#pragma once

#include "python/types.h"

extern PyType_Spec arena_buffer_spec;
