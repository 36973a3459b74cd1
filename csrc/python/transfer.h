/* The Transfer type: waiting, cancelling, and reporting the outcome. */
#pragma once

#include "python/types.h"

extern PyType_Spec transfer_spec;
