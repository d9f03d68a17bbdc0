#include "train/run/summary.h"

#include "base/strings.h"
#include "checkpoints/hugging_face/model_type.h"
#include "options/options.h"
#include "train/start/corpus.h"

#include <inttypes.h>
#include <string.h>

void warn_of_suspicious_settings(const Run *run) {
    const Config *config = run->config;
    const char *unsupported_reason = get_hf_export_unsupported_reason(&config->model.shape);
    if (unsupported_reason)
        warn("this model cannot be exported, as it fits no Hugging Face type: %s",
             unsupported_reason);
    const MoeConfig *moe = &config->model.shape.moe;
    if (moe->expert_count > 1 && moe->top_k == 1 && moe->renormalize)
        warn("with model.moe.top_k 1 and model.moe.renormalize true, only the balancing loss "
             "trains the router: set model.moe.renormalize=false in a new run");
    if (config->optimizer.warmup > run->initial_state->total_steps)
        warn("optimizer.warmup is %" PRId64 " steps and the run has %" PRId64
             ", so the learning rate never reaches optimizer.lr",
             config->optimizer.warmup, run->initial_state->total_steps);
    if (config->run.valid_every > 0 && run->sources->valid_count == 0)
        warn("run.valid_every does nothing without data.valid or data.valid_fraction");
    int64_t micro_rows = run->engine->model->options.batch.sequence_count;
    int64_t rows = round_up(config->train.rows, run->engine->mesh.dp * micro_rows);
    if (rows > config->train.rows)
        warn("%" PRId64 " of a step's %" PRId64
             " rows are empty, but still take time: make train.rows a "
             "multiple of dp x micro_rows, which is %d x %" PRId64,
             rows - config->train.rows, rows, run->engine->mesh.dp, config->train.micro_rows);
}

static void print_mesh(ConsoleLogger *console, const Engine *engine,
                       const ParallelConfig *parallel) {
    Mesh mesh = engine->mesh;
    int rank_count = mesh_count_ranks(mesh), ring_size = mesh.cp / mesh.ulysses;
    console_print_line(console, "mesh     %d rank%s: tp %d x cp %d x pp %d x dp %d%s%s", rank_count,
                       rank_count == 1 ? "" : "s", mesh.tp, mesh.cp, mesh.pp, mesh.dp,
                       rank_count == 1 ? "" : ", over ",
                       rank_count == 1 ? "" : engine->transport->name);
    if (mesh.ulysses > 1)
        console_print_line(console, "         Ulysses over %d ranks", mesh.ulysses);
    if (ring_size > 1)
        console_print_line(console, "         %s over %d ranks, layout %s",
                           parallel->cp_method == CP_ALLGATHER ? "all-gather" : "ring", ring_size,
                           get_layout_name(parallel->cp_layout));
    if (mesh.pp > 1)
        console_print_line(console, "         1F1B with %" PRId64 " stages and %d micro-batches",
                           mesh.pp * parallel->virtual_stages, engine->micro_batch_count);
    if (mesh.ep > 1)
        console_print_line(console, "         experts over %d ranks", mesh.ep);
    if (mesh.dp * mesh.cp > 1)
        console_print_line(console, "         %s sharded over %d ranks, %d cop%s",
                           parallel->shard == SHARD_FULL ? "weights and optimizer" : "optimizer",
                           engine->groups[AXIS_SHARD].size, mesh.replicas,
                           mesh.replicas == 1 ? "y" : "ies");
}

/* Names the kinds that take 1% or more. */
static void print_memory(ConsoleLogger *console, const Engine *engine) {
    char *kinds = duplicate_string("");
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        if (engine->arena.bytes_by_kind[kind] * 100 >= engine->arena.used_bytes)
            append_string(&kinds, "%s%s %s", *kinds ? ", " : "", get_memory_kind_name(kind),
                          format_bytes(engine->arena.bytes_by_kind[kind]).text);
    console_print_line(console, "memory   %s a rank at most; rank 0: %s",
                       format_bytes(engine->peak_bytes).text, kinds);
    free(kinds);
    if (engine->model->options.offload)
        console_print_line(console,
                           "         and %s of pinned host memory, for offloaded activations",
                           format_bytes(engine_get_offloaded_bytes(engine)).text);
}

static void print_epochs(ConsoleLogger *console, const DataSources *sources, const Config *config,
                         const InitialState *initial_state) {
    /* Inherited steps may have used other data, and a resume does not know their count. */
    bool inherits_step = config->train.carry & CARRY_STEP;
    int64_t steps = initial_state->total_steps - (inherits_step ? initial_state->state.step : 0);
    const char *qualifier = inherits_step ? " more" : "";
    if (sources->train_count == 1) {
        if (config->train.epochs == 0)
            console_print_line(console, "         about %.3g%s epochs",
                               sources_estimate_epochs(sources, 0, config, steps), qualifier);
        return;
    }
    const PathGroup *groups = config->data.train.items;
    for (int i = 0; i < sources->train_count; i++)
        console_print_line(console, "         %.3g%% of the rows, about %.3g%s epochs: %s%s",
                           100 * loader_get_source_fraction(sources->train, i),
                           sources_estimate_epochs(sources, i, config, steps), qualifier,
                           groups[i].paths.items[0], groups[i].paths.count > 1 ? ", ..." : "");
}

static void print_data(ConsoleLogger *console, const DataSources *sources, const Config *config,
                       int64_t steps) {
    DatasetSummary data = sources_get_summary(sources);
    console_print_line(console,
                       "data     %" PRId64 " document%s, %" PRId64 " tokens; %" PRId64
                       " step%s of %" PRId64 " x %" PRId64 " tokens",
                       data.document_count, data.document_count == 1 ? "" : "s", data.token_count,
                       steps, steps == 1 ? "" : "s", config->train.rows, config->data.seq_len);
    char *notes = describe_data_selection(sources, config);
    for (const char *line = notes; *line; line = strchr(line, '\n') + 1)
        console_print_line(console, "         %.*s", (int)strcspn(line, "\n"), line);
    free(notes);
}

char *describe_rope(const Config *config) {
    RopeConfig rope = config->model.shape.rope;
    char *text = format_string("RoPE theta %.10g", rope.theta);
    if (rope.scaling == SCALING_NONE)
        return text;
    char *scaling = format_option_value(option_find("model.rope.scaling"), config);
    append_string(&text, ", %s x %g", scaling, rope.factor);
    if (rope.original_length > 0)
        append_string(&text, " from %" PRId64 " tokens", rope.original_length);
    free(scaling);
    return text;
}

static void print_model(ConsoleLogger *console, const Engine *engine, const Config *config) {
    ModelConfig shape = config->model.shape;
    console_print_line(console,
                       "model    %.4gM parameters in %s: %" PRId64 " layer%s, dim %" PRId64
                       ", %" PRId64 " heads (%" PRId64 " KV), FFN %" PRId64 ", vocabulary %" PRId64,
                       (double)parameter_table_count_elements(&engine->model->weights.table) / 1e6,
                       get_dtype_name(engine->model->options.type), shape.layer_count,
                       shape.layer_count == 1 ? "" : "s", shape.dim, shape.head_count,
                       shape.kv_head_count, shape.ffn_dim, shape.vocab_size);
    if (shape.moe.expert_count > 0)
        console_print_line(console,
                           "         %" PRId64 " layers with %" PRId64 " experts of FFN %" PRId64
                           ": top %" PRId64 ", and %" PRId64 " shared",
                           count_moe_layers(&shape), shape.moe.expert_count, shape.moe.ffn_dim,
                           shape.moe.top_k, shape.moe.shared_expert_count);
    char *rope = describe_rope(config);
    console_print_line(console, "         %s", rope);
    free(rope);
}

static void print_initial_state(ConsoleLogger *console, const InitialState *initial_state,
                                const Config *config) {
    if (initial_state->start != START_NEW) {
        console_print_line(console, "run      %s, resuming after step %" PRId64, config->run.dir,
                           initial_state->state.step);
        return;
    }
    char *carry_value = format_option_value(option_find("train.carry"), config);
    console_print_line(console, "run      %s, from %s%s%s", config->run.dir,
                       initial_state->checkpoint ? initial_state->checkpoint : "new weights",
                       config->train.carry ? ", carrying " : "",
                       config->train.carry ? carry_value : "");
    free(carry_value);
}

void print_summary(Run *run) {
    ConsoleLogger *console = &run->console;
    const Engine *engine = run->engine;
    const Config *config = run->config;
    print_model(console, engine, config);
    print_data(console, run->sources, config, run->initial_state->total_steps);
    print_epochs(console, run->sources, config, run->initial_state);
    console_print_line(console, "device   %s", engine->device->description);
    for (const char *line = engine->kernel_choices; line && *line; line = strchr(line, '\n') + 1)
        console_print_line(console, "         %.*s", (int)strcspn(line, "\n"), line);
    print_mesh(console, engine, &config->parallel);
    print_memory(console, engine);
    print_initial_state(console, run->initial_state, config);
}
