/* Times the CPU's attention, forward and backward, as a fraction of the cores' peak FLOP/s.
 *
 *   [OMP_NUM_THREADS=N] build/bench/time_attention [PATTERN]
 *
 * PATTERN is a glob over the cases, which are named INSTRUCTIONS/TYPE/HEAD_DIM/WORKLOAD. The peak
 * is measured anew in each round. An attended pair costs 4 x head_dim FLOP a head forward and 10 x
 * head_dim backward; masked pairs are not counted. */
#include "base/clock.h"
#include "base/strings.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/peak.h"
#include "tests/kernels/tensor_pool.h"

#include <fnmatch.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>

constexpr int ROUND_COUNT = 7;
constexpr int MAX_DOCUMENT_COUNT = 8;

/* The documents' lengths repeat until the tokens are used up. See also workloads.py. */
typedef struct {
    const char *name;
    int64_t tokens, heads, kv_heads, lengths[MAX_DOCUMENT_COUNT];
} Workload;

static const Workload WORKLOADS[] = {
    {"S", 4096, 4, 2, {2048}},
    {"L", 16384, 4, 2, {16384}},
    {"P", 16384, 4, 2, {8192, 4096, 2048, 1024, 512, 256, 128, 128}},
    {"SmolLM2", 2048, 9, 3, {2048}},
    {"one-head", 8192, 1, 1, {8192}},
    {"short", 16384, 4, 2, {37, 250, 101, 64, 180, 15, 333, 90}},
};

typedef struct {
    AttentionParams attention;
    AttentionGradients gradients;
    Tensor out;
    double pairs;
} Problem;

/* Returns the number of attended pairs. */
static double write_key_ranges(int32_t *key_ranges, const Workload *workload) {
    double pairs = 0;
    for (int64_t i = 0, start = 0, document = 0; i < workload->tokens; i++) {
        if (i == start + workload->lengths[document]) {
            start = i;
            document = (document + 1) % MAX_DOCUMENT_COUNT;
            document = workload->lengths[document] ? document : 0;
        }
        key_ranges[2 * i] = cast_to_int(start);
        key_ranges[2 * i + 1] = cast_to_int(i + 1);
        pairs += (double)(i + 1 - start);
    }
    return pairs;
}

static Problem make_problem(TensorPool *pool, const Workload *workload, DType type,
                            int64_t head_dim) {
    int64_t tokens = workload->tokens, heads = workload->heads;
    int64_t q_cols = heads * head_dim, kv_cols = workload->kv_heads * head_dim;
    Problem problem = {.attention = {.head_dim = head_dim, .scale = 1 / sqrtf((float)head_dim)}};
    problem.attention.q = pool_random(pool, type, tokens, q_cols);
    problem.attention.k = pool_random(pool, type, tokens, kv_cols);
    problem.attention.v = pool_random(pool, type, tokens, kv_cols);
    problem.attention.key_ranges = pool_tensor(pool, INT32, tokens, 2);
    problem.gradients.dq = pool_random(pool, FP32, tokens, q_cols);
    problem.gradients.dk = pool_random(pool, FP32, tokens, kv_cols);
    problem.gradients.dv = pool_random(pool, FP32, tokens, kv_cols);
    problem.gradients.dout = pool_random(pool, type, tokens, q_cols);
    problem.gradients.lse = pool_tensor(pool, FP32, tokens, heads);
    problem.gradients.softmax_delta = pool_random(pool, FP32, tokens, heads);
    problem.out = pool_tensor(pool, type, tokens, q_cols);
    problem.pairs = write_key_ranges(problem.attention.key_ranges.data, workload);
    return problem;
}

/* Interference from other processes only slows a round, so each result is from its best round. */
static void time_case(Device *device, const char *name, Problem problem) {
    double peak_flops = 0, forward_seconds = INFINITY, backward_seconds = INFINITY;
    AttentionOutput output = {.lse = problem.gradients.lse, .out = problem.out, .is_first = true};
    for (int round = 0; round < ROUND_COUNT; round++) {
        peak_flops = fmax(peak_flops,
                          cpu_measure_peak_flops(device->state, problem.attention.q.type, 0.005));
        double start = get_monotonic_seconds();
        attention_forward(device, output, problem.attention);
        double middle = get_monotonic_seconds();
        attention_backward(device, problem.gradients, problem.attention);
        backward_seconds = fmin(backward_seconds, get_monotonic_seconds() - middle);
        forward_seconds = fmin(forward_seconds, middle - start);
    }
    double unit_flop = problem.pairs * (double)problem.attention.q.cols;
    double total_flops = 14 * unit_flop / (forward_seconds + backward_seconds);
    printf("| %-24s | %5.0f | %7.0f | %6.1f%% | %7.1f%% | %4.1f%% |\n", name, peak_flops / 1e9,
           total_flops / 1e9, 400 * unit_flop / forward_seconds / peak_flops,
           1000 * unit_flop / backward_seconds / peak_flops, 100 * total_flops / peak_flops);
    fflush(stdout);
}

/* Returns the number of cases that match. */
static int time_workloads(Device *device, InstructionSet isa, DType type, const char *pattern) {
    static const char *const isa_names[] = {"portable", "avx2", "avx512", "avx512"};
    int case_count = 0;
    ((Cpu *)device->state)->isa = isa;
    for (int head_dim = 64; head_dim <= 128; head_dim *= 2)
        for (const Workload *workload = WORKLOADS; workload < WORKLOADS + COUNT_OF(WORKLOADS);
             workload++) {
            char *name = format_string("%s/%s/%d/%s", isa_names[isa], get_dtype_name(type),
                                       head_dim, workload->name);
            if (fnmatch(pattern, name, 0) == 0) {
                TensorPool pool = {.device = device};
                time_case(device, name, make_problem(&pool, workload, type, head_dim));
                pool_release(&pool);
                case_count++;
            }
            free(name);
        }
    return case_count;
}

int main(int argc, char **argv) {
    if (argc > 2 || (argc == 2 && argv[1][0] == '-'))
        raise_input_error("usage: [OMP_NUM_THREADS=N] %s [PATTERN]", argv[0]);
    const char *pattern = argc == 2 ? argv[1] : "*";
    Device *device =
        device_open((DeviceRequest){.kind = DEVICE_CPU, .thread_count = omp_get_max_threads()});
    TensorPool pool = {.device = device};
    device->workspace = pool_tensor(&pool, INT32, 1, ceil_div(device->workspace_bytes, 4)).data;
    printf("%s; GFLOP/s, and fractions of the peak\n\n", device->description);
    printf("| %-24s |  peak | reached | forward | backward |  both |\n", "case");
    printf("| --- | --- | --- | --- | --- | --- |\n");
    InstructionSet best_isa = cpu_get_best_isa();
    int case_count = time_workloads(device, best_isa, FP32, pattern);
    if (best_isa == ISA_AVX512_BF16)
        case_count += time_workloads(device, best_isa, BF16, pattern);
    if (best_isa > ISA_AVX2)
        case_count += time_workloads(device, ISA_AVX2, FP32, pattern);
    pool_release(&pool);
    device_close(device);
    if (case_count == 0)
        raise_input_error("no case matches \"%s\"; try one like \"*/fp32/64/L\"", pattern);
    return 0;
}
