#include "base/integers.h"
#include "optimizer/lr_schedule.h"
#include "tests/unit/testing.h"

#include <math.h>

static OptimizerConfig make_optimizer_config(LrSchedule schedule, int64_t warmup,
                                             int64_t decay_steps) {
    return (OptimizerConfig){.lr = 2,
                             .final_lr_ratio = 0.25,
                             .schedule = schedule,
                             .warmup = warmup,
                             .decay_steps = decay_steps};
}

/* `expected_rates` are for steps 1 to `step_count`, in a schedule of `total_steps`. */
static void expect_rates(OptimizerConfig config, int64_t total_steps, const double *expected_rates,
                         int step_count) {
    for (int step = 1; step <= step_count; step++) {
        double rate = compute_learning_rate(&config, step, total_steps);
        if (!(fabs(rate - expected_rates[step - 1]) < 1e-12))
            fail_msg("step %d: learning rate is %.17g, expected %.17g", step, rate,
                     expected_rates[step - 1]);
    }
}

TEST(constant_schedule_keeps_lr_after_warmup) {
    const double expected_rates[] = {0.5, 1, 1.5, 2, 2, 2};
    expect_rates(make_optimizer_config(SCHEDULE_CONSTANT, 4, 0), 6, expected_rates,
                 COUNT_OF(expected_rates));
}

TEST(linear_schedule_decays_to_final_lr_after_warmup) {
    const double expected_rates[] = {1, 2, 1.5, 1, 0.5, 0.5, 0.5};
    expect_rates(make_optimizer_config(SCHEDULE_LINEAR, 2, 0), 5, expected_rates,
                 COUNT_OF(expected_rates));
}

TEST(cosine_schedule_decays_over_half_a_period) {
    const double expected_rates[] = {2, 1.625, 0.875, 0.5}; /* cos(60 degrees) = 0.5 */
    expect_rates(make_optimizer_config(SCHEDULE_COSINE, 1, 0), 4, expected_rates,
                 COUNT_OF(expected_rates));
}

TEST(wsd_schedule_decays_over_last_tenth_of_steps) {
    double expected_rates[30];
    for (int i = 0; i < COUNT_OF(expected_rates); i++)
        expected_rates[i] = 2;
    expected_rates[27] = 1.5;
    expected_rates[28] = 1;
    expected_rates[29] = 0.5;
    expect_rates(make_optimizer_config(SCHEDULE_WSD, 0, 0), 30, expected_rates,
                 COUNT_OF(expected_rates));
}

TEST(decay_applies_to_last_decay_steps) {
    const double expected_rates[] = {2, 2, 2, 1.25, 0.5};
    expect_rates(make_optimizer_config(SCHEDULE_COSINE, 0, 2), 5, expected_rates,
                 COUNT_OF(expected_rates));
    expect_rates(make_optimizer_config(SCHEDULE_LINEAR, 0, 2), 5, expected_rates,
                 COUNT_OF(expected_rates));
    expect_rates(make_optimizer_config(SCHEDULE_WSD, 0, 2), 5, expected_rates,
                 COUNT_OF(expected_rates));
}

TEST(decay_does_not_overlap_warmup) {
    const double expected_rates[] = {1, 2, 1.25, 0.5};
    expect_rates(make_optimizer_config(SCHEDULE_LINEAR, 2, 100), 4, expected_rates,
                 COUNT_OF(expected_rates));
    const double warmup_rates[] = {0.25, 0.5};
    expect_rates(make_optimizer_config(SCHEDULE_COSINE, 8, 0), 2, warmup_rates,
                 COUNT_OF(warmup_rates));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(constant_schedule_keeps_lr_after_warmup),
        cmocka_unit_test(linear_schedule_decays_to_final_lr_after_warmup),
        cmocka_unit_test(cosine_schedule_decays_over_half_a_period),
        cmocka_unit_test(wsd_schedule_decays_over_last_tenth_of_steps),
        cmocka_unit_test(decay_applies_to_last_decay_steps),
        cmocka_unit_test(decay_does_not_overlap_warmup),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
