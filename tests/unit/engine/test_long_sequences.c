/* Memory requirements of the longest sequences, as counted by the arena. */
#include "base/strings.h"
#include "engine/engine.h"
#include "kernels/gpu.h"
#include "options/resolve.h"
#include "tests/unit/testing.h"

typedef struct {
    int64_t device_bytes, host_bytes;
} MemoryUsage;

static MemoryUsage plan_llama_8b_memory(char *override) {
    Config config = config_load(LONGSHIP_ROOT "/configs/llama-8b-1m.yaml", &override, 1);
    config_resolve(&config, (DatasetSummary){});
    Device device = make_planning_gpu(config.run.deterministic);
    MemoryUsage max_usage = {};
    for (int rank = 0; rank < 8; rank++) {
        Engine *engine = engine_plan(&config, &device, rank, 8, true);
        assert_int_equal(parameter_table_count_elements(&engine->model->weights.table), 8030261248);
        max_usage.device_bytes = max64(max_usage.device_bytes, engine->arena.used_bytes);
        max_usage.host_bytes = max64(max_usage.host_bytes, engine_get_offloaded_bytes(engine));
        engine_free(engine);
    }
    print_message("%s: %s on each GPU, %s of host memory for each\n", override,
                  format_bytes(max_usage.device_bytes).text,
                  format_bytes(max_usage.host_bytes).text);
    config_free(&config);
    return max_usage;
}

TEST(llama_8b_on_a_million_tokens_fits_8_gpus_of_80_gb) {
    const int64_t capacity = 80000000000 - ((int64_t)4 << 30); /* minus a reserve for libraries */
    assert_in_range(plan_llama_8b_memory("memory.recompute=keep_attention").device_bytes, 1,
                    capacity);
    assert_in_range(plan_llama_8b_memory("memory.recompute=full").device_bytes, 1, capacity);
    assert_true(plan_llama_8b_memory("memory={recompute: none, offload: false}").device_bytes >
                capacity);
    assert_int_equal(plan_llama_8b_memory("memory={recompute: full, offload: false}").host_bytes,
                     0);
}

TEST(memory_grows_at_most_linearly_with_seq_len) {
    MemoryUsage baseline = plan_llama_8b_memory("data.seq_len=1048576");
    MemoryUsage tenfold = plan_llama_8b_memory("data.seq_len=10485760");
    assert_in_range(tenfold.device_bytes, baseline.device_bytes, 10 * baseline.device_bytes);
    assert_in_range(tenfold.host_bytes, baseline.host_bytes, 10 * baseline.host_bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(llama_8b_on_a_million_tokens_fits_8_gpus_of_80_gb),
        cmocka_unit_test(memory_grows_at_most_linearly_with_seq_len)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
