/* Builds the output of `longship plan` as the object that --json prints; docs/planning.md lists its
 * fields. The text report is printed from the same object, so the two cannot differ. */
#pragma once

#include "planner/search.h"

#include <jansson.h>

/* `total_steps` is the run's length, or 0 if unknown. */
json_t *build_plan_json(const PlanJob *job, StepSample *sample, int64_t total_steps);
json_t *build_search_json(const PlanJob *job, StepSample *sample, int64_t total_steps);

/* Prints the result of build_plan_json or build_search_json as text. */
void print_plan_report(const json_t *plan);
