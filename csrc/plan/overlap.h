/* Finds out whether a plan would copy two different bytes to one place.
 *
 * It goes by addresses, since two regions may be the same memory. Pieces that copy the same byte to
 * the same place, as those of tied weights do, have one result and are allowed. */
#pragma once

#include "plan/plan.h"

bool mesh_overlap_search(const struct mesh_plan *plan, struct mesh_error *error);

/* Returns false if the plan must be refused. */
static inline bool mesh_overlap_check(const struct mesh_plan *plan, struct mesh_error *error)
{
    return plan->fragments < 2 || mesh_overlap_search(plan, error);
}
