/* The type Keeper, which owns the thread of engine/keeper.h. */
#pragma once

#include "python/api.h"

extern PyType_Spec keeper_spec;
