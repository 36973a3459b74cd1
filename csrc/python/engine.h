/* The Engine type, which wraps engine/engine.h. Its method table also lists functions of other
 * files. */
#pragma once

#include "python/types.h"

extern PyType_Spec engine_spec;
