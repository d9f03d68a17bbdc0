/* Tests how a rank's memory depends on the mesh, as counted by the arena allocator. */
#include "base/strings.h"
#include "engine/engine.h"
#include "tests/unit/testing.h"

#include <stdio.h>

/* Llama 3's layers, with a smaller vocabulary so that a layer is the largest gathered unit. */
#define MODEL                                                                                      \
    "model: {layers: 32, dim: 4096, heads: 32, kv_heads: 8, head_dim: 128, ffn_dim: 14336,\n"      \
    "        vocab: 32000}\n"
static const int64_t DIM = 4096, LAYERS = 32, VOCAB = 32000, FFN_DIM = 14336, KV_DIM = 1024;
constexpr int CHUNK_TOKENS = 1024;

typedef struct {
    const char *parallel, *precision;
    int seq_len, rows, rank, rank_count;
} PlanCase;

static Arena plan_arena(PlanCase plan_case) {
    char *text = format_string(MODEL "data: {seq_len: %d}\n"
                                     "train: {rows: %d, precision: %s}\n"
                                     "parallel: {%s}\n",
                               plan_case.seq_len ? plan_case.seq_len : 8192,
                               plan_case.rows ? plan_case.rows : 1,
                               plan_case.precision ? plan_case.precision : "fp32",
                               plan_case.parallel ? plan_case.parallel : "");
    Config config = config_parse(text, "test");
    Device device = {.chunk_tokens = CHUNK_TOKENS};
    Engine *engine = engine_plan(&config, &device, plan_case.rank,
                                 plan_case.rank_count ? plan_case.rank_count : 1, true);
    Arena arena = engine->arena;
    engine_free(engine);
    config_free(&config);
    free(text);
    return arena;
}

static int64_t get_planned_bytes(MemoryKind kind, PlanCase plan_case) {
    return plan_arena(plan_case).bytes_by_kind[kind];
}

static int64_t count_layer_elements(void) { return DIM * (2 + 2 * DIM + 2 * KV_DIM + 3 * FFN_DIM); }

static int64_t count_model_elements(void) {
    return LAYERS * count_layer_elements() + DIM * (1 + 2 * VOCAB);
}

TEST(full_sharding_divides_state_and_gathers_two_layers) {
    const char *meshes[] = {"cp: 1", "cp: 2", "cp: 4"};
    for (int i = 0; i < 4 * COUNT_OF(meshes); i++) {
        Arena arena =
            plan_arena((PlanCase){.parallel = meshes[i / 4], .rank = i % 4, .rank_count = 4});
        assert_int_equal(arena.bytes_by_kind[MEMORY_WEIGHTS], 4 * count_model_elements() / 4);
        assert_int_equal(arena.bytes_by_kind[MEMORY_GRADIENTS], 4 * count_model_elements() / 4);
        assert_int_equal(arena.bytes_by_kind[MEMORY_OPTIMIZER], 8 * count_model_elements() / 4);
        /* Two layers' weights, and two layers' gradients awaiting reduction. */
        assert_int_equal(arena.bytes_by_kind[MEMORY_GATHERED], 2 * 8 * count_layer_elements());
    }
}

TEST(optimizer_sharding_replicates_weights_and_gathers_nothing) {
    Arena arena = plan_arena((PlanCase){.parallel = "shard: optimizer", .rank_count = 4});
    assert_int_equal(arena.bytes_by_kind[MEMORY_WEIGHTS], 4 * count_model_elements());
    assert_int_equal(arena.bytes_by_kind[MEMORY_OPTIMIZER], 8 * count_model_elements() / 4);
    assert_int_equal(arena.bytes_by_kind[MEMORY_GATHERED], 0);
}

TEST(ring_attention_divides_activations_by_cp) {
    PlanCase single_rank_case = {.precision = "bf16", .seq_len = 1 << 20};
    Arena single_rank_arena = plan_arena(single_rank_case);
    int64_t single_rank_bytes = single_rank_arena.bytes_by_kind[MEMORY_ACTIVATIONS] +
                                single_rank_arena.bytes_by_kind[MEMORY_SCRATCH];
    for (int cp = 2; cp <= 64; cp *= 2) {
        char parallel[32];
        snprintf(parallel, sizeof parallel, "cp: %d", cp);
        PlanCase sharded_case = single_rank_case;
        sharded_case.parallel = parallel;
        sharded_case.rank_count = cp;
        Arena sharded_arena = plan_arena(sharded_case);
        assert_int_equal(sharded_arena.bytes_by_kind[MEMORY_ACTIVATIONS] * cp,
                         single_rank_arena.bytes_by_kind[MEMORY_ACTIVATIONS]);
        /* The in-flight KV blocks are small relative to the activations, and also shrink with
         * cp. */
        int64_t sharded_bytes = sharded_arena.bytes_by_kind[MEMORY_ACTIVATIONS] +
                                sharded_arena.bytes_by_kind[MEMORY_SCRATCH];
        assert_true(sharded_bytes * cp <= single_rank_bytes + single_rank_bytes / 50);
    }
}

TEST(logit_bytes_are_independent_of_seq_len) {
    int64_t logit_bytes = get_planned_bytes(MEMORY_LOGITS, (PlanCase){.seq_len = CHUNK_TOKENS});
    assert_int_equal(logit_bytes / (4 * VOCAB), CHUNK_TOKENS);
    assert_int_equal(get_planned_bytes(MEMORY_LOGITS, (PlanCase){.seq_len = 1 << 20}), logit_bytes);
}

TEST(stage_stores_activations_of_in_flight_micro_batches_only) {
    for (int stage = 0; stage < 4; stage++) {
        PlanCase plan_case = {.parallel = "pp: 4", .rank = stage, .rank_count = 4};
        int64_t micro_batch_bytes = get_planned_bytes(MEMORY_ACTIVATIONS, plan_case);
        for (plan_case.rows = 2; plan_case.rows <= 64; plan_case.rows *= 2)
            assert_int_equal(get_planned_bytes(MEMORY_ACTIVATIONS, plan_case),
                             micro_batch_bytes * min64(plan_case.rows, 4 - stage));
    }
}

/* The LM head costs 0.6 layers with full attention, and 2 layers with the sliding window. */
TEST(sliding_window_moves_layers_off_the_lm_head_stage) {
    for (int window = 0; window <= 4096; window += 4096) {
        Config config = config_parse("model: {layers: 4, dim: 4096, heads: 32, kv_heads: 8,\n"
                                     "        head_dim: 128, ffn_dim: 14336, vocab: 128256}\n"
                                     "data: {seq_len: 131072}\n"
                                     "train: {precision: bf16}\n"
                                     "parallel: {pp: 2}\n",
                                     "test");
        config.model.shape.window = window;
        Device device = {.chunk_tokens = CHUNK_TOKENS};
        Engine *engine = engine_plan(&config, &device, 0, 2, true);
        assert_int_equal(engine->model->stages[0].layers.count, window > 0 ? 3 : 2);
        engine_free(engine);
        config_free(&config);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(full_sharding_divides_state_and_gathers_two_layers),
        cmocka_unit_test(optimizer_sharding_replicates_weights_and_gathers_nothing),
        cmocka_unit_test(ring_attention_divides_activations_by_cp),
        cmocka_unit_test(logit_bytes_are_independent_of_seq_len),
        cmocka_unit_test(stage_stores_activations_of_in_flight_micro_batches_only),
        cmocka_unit_test(sliding_window_moves_layers_off_the_lm_head_stage)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
