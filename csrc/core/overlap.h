/* Finds out whether a plan would copy two different bytes to one place.
 *
 * It goes by addresses, since two regions may be the same memory. Pieces that copy the same byte to
 * the same place, as those of tied weights do, have one result and are allowed. */
#pragma once

#include "core/plan.h"

bool mr_overlap_search(const struct mr_plan *plan, struct mr_error *error);

/* False if the plan must be refused. */
static inline bool mr_overlap_check(const struct mr_plan *plan, struct mr_error *error)
{
    return plan->fragments < 2 || mr_overlap_search(plan, error);
}
