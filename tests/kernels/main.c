/* Runs the table of kernel cases on a device; on the CPU, once for each instruction set. A test is
 * named KERNEL/CASE/TYPE/LAYOUT. */
#include "base/heap.h"
#include "base/strings.h"
#include "kernels/cpu/cpu.h"
#include "kernels/gpu.h"
#include "tests/kernels/cases.h"

#include <fnmatch.h>
#include <string.h>

#define USAGE                                                                                      \
    "[--device cpu|cuda] [--nondeterministic] [--portable] [--large] [--poisoned] "                \
    "[--skip PATTERN]... [PATTERN]"

constexpr int THREAD_COUNT = 3;
constexpr int LAYOUT_COUNT = MISALIGNED + 1;
constexpr int WORKSPACE_GUARD = 256;
constexpr int MAX_SKIPS = 16;

typedef struct {
    DeviceRequest request;
    bool portable; /* leaves the Hopper kernels off */
    bool large;
    bool poisoned; /* new memory is all 0xff, as the emulator's is */
    const char *pattern, *skips[MAX_SKIPS];
    int skip_count;
} Options;

typedef struct {
    const KernelCase *kernel_case;
    char *name;
    KernelFixture fixture;
} Test;

static Options parse_options(int argc, char **argv) {
    Options options = {
        .request = {.kind = DEVICE_CPU,
                    .thread_count = THREAD_COUNT,
                    .local_rank_count = 1,
                    .deterministic = true},
        .pattern = "*",
    };
    for (int i = 1; i < argc; i++) {
        const char *argument = argv[i], *value = i + 1 < argc ? argv[i + 1] : "";
        if (!strcmp(argument, "--device") && (!strcmp(value, "cpu") || !strcmp(value, "cuda")))
            options.request.kind = strcmp(argv[++i], "cpu") ? DEVICE_CUDA : DEVICE_CPU;
        else if (!strcmp(argument, "--skip") && *value && options.skip_count < MAX_SKIPS)
            options.skips[options.skip_count++] = argv[++i];
        else if (!strcmp(argument, "--nondeterministic"))
            options.request.deterministic = false;
        else if (!strcmp(argument, "--portable"))
            options.portable = true;
        else if (!strcmp(argument, "--large"))
            options.large = true;
        else if (!strcmp(argument, "--poisoned"))
            options.poisoned = true;
        else if (argument[0] != '-')
            options.pattern = argument;
        else
            raise_input_error("invalid argument \"%s\"; usage: %s " USAGE, argument, argv[0]);
    }
    return options;
}

static Tensor get_workspace_guard(Device *device) {
    return make_tensor_view((char *)device->workspace + device->workspace_bytes, INT32, 1,
                            WORKSPACE_GUARD);
}

/* Filled with NaN, and followed by a guard. The emulator's cost at each launch grows with the pages
 * written, so memory that is already poisoned is not filled. */
static void allocate_workspace(Device *device, bool poisoned) {
    int64_t word_count = ceil_div(device->workspace_bytes, 4) + WORKSPACE_GUARD;
    device->workspace = device_allocate(device, word_count * 4);
    REQUIRE(device->workspace);
    if (poisoned)
        return;
    int32_t *poison = memset(NEW(int32_t, word_count), 0xff, (size_t)word_count * 4);
    device_write(device, make_tensor_view(device->workspace, INT32, 1, word_count), poison);
    free(poison);
}

/* A kernel that fails its check would leave the cases to the portable one, and they would pass. */
static void enable_hopper_kernels(Device *device) {
    for (HopperKernel kernel = 0; kernel < HOPPER_KERNEL_COUNT; kernel++) {
        const char *defect = gpu_enable_hopper_kernel(device, kernel);
        if (defect)
            raise_runtime_error("Hopper kernel %d failed its start-up check: %s", kernel, defect);
    }
}

/* Returns the digest of the results. */
static uint64_t run_case(Test *test, int64_t address_offset, int block_limit) {
    KernelFixture *fixture = &test->fixture;
    fixture->device->block_limit = block_limit;
    fixture->address_offset = address_offset;
    fixture->random_counter = fixture->digest = 0;
    test->kernel_case->check(fixture);
    fixture_expect_unmodified(fixture);
    const double *guard = read_values(fixture, get_workspace_guard(fixture->device));
    for (int i = 0; i < WORKSPACE_GUARD; i++)
        if (guard[i] != -1)
            fail_msg("%s", "a write past the end of the workspace");
    fixture_release(fixture);
    return fixture->digest;
}

/* The CPU's bits must not depend on addresses either. A GPU may choose a kernel by alignment, but
 * its bits must not depend on the number of blocks. */
static void run_and_repeat(void **state) {
    Test *test = *state;
    const Device *device = test->fixture.device;
    bool on_cpu = device->kind == DEVICE_CPU;
    bool repeat = device->deterministic && test->kernel_case->variants != LARGE &&
                  (on_cpu || test->fixture.layout == CONTIGUOUS);
    uint64_t digest = run_case(test, 0, 0);
    int block_limit = 1 + (int)(test->kernel_case - kernel_cases) % 5;
    if (repeat && run_case(test, on_cpu ? 3 : 0, block_limit) != digest)
        fail_msg("%s", "the second run is not bit-identical");
}

static int release_test(void **state) {
    fixture_release(&((Test *)*state)->fixture);
    return 0;
}

static bool has_variant(Variants variants, DType type, TensorLayout layout) {
    if (variants >= SINGLE_VARIANT)
        return type == BF16 && layout == CONTIGUOUS;
    return variants == ALL_VARIANTS || variants == (type == FP32 ? FP32_ONLY : BF16_ONLY);
}

static bool is_selected(const Options *options, const Test *test) {
    Variants variants = test->kernel_case->variants;
    if (!has_variant(variants, test->fixture.type, test->fixture.layout))
        return false;
    for (int i = 0; i < options->skip_count; i++)
        if (fnmatch(options->skips[i], test->name, 0) == 0)
            return false;
    return (variants < SLOW || options->large) && fnmatch(options->pattern, test->name, 0) == 0;
}

static Test make_test(Device *device, const KernelCase *kernel_case, DType type,
                      TensorLayout layout) {
    static const char *const layout_names[LAYOUT_COUNT] = {"dense", "strided", "misaligned"};
    CaseParams shape = kernel_case->shape;
    shape.part_count = max64(shape.part_count, 1);
    shape.deviation = shape.deviation > 0 ? shape.deviation : 3;
    return (Test){
        .kernel_case = kernel_case,
        .name = format_string("%s/%s/%s", kernel_case->name, get_dtype_name(type),
                              layout_names[layout]),
        .fixture = {.device = device, .shape = shape, .type = type, .layout = layout},
    };
}

/* Returns the number of failures. */
static int run_cases(Device *device, const Options *options, const char *group) {
    int test_count = kernel_case_count * 2 * LAYOUT_COUNT, selected_count = 0;
    Test *tests = NEW(Test, test_count);
    struct CMUnitTest *units = NEW(struct CMUnitTest, test_count);
    for (int i = 0; i < test_count; i++) {
        tests[i] = make_test(device, &kernel_cases[i / (2 * LAYOUT_COUNT)],
                             i / LAYOUT_COUNT % 2 ? BF16 : FP32, (TensorLayout)(i % LAYOUT_COUNT));
        if (is_selected(options, &tests[i]))
            units[selected_count++] = (struct CMUnitTest){tests[i].name, run_and_repeat, nullptr,
                                                          release_test, &tests[i]};
    }
    if (selected_count == 0)
        raise_input_error("no case matches \"%s\"; try one like \"attention/*/bf16/*\"",
                          options->pattern);
    print_message("%s\n", group);
    int failures = _cmocka_run_group_tests(group, units, (size_t)selected_count, nullptr, nullptr);
    for (int i = 0; i < test_count; i++)
        free(tests[i].name);
    free(units);
    free(tests);
    return failures;
}

static void skip_test(void **state) {
    (void)state;
    skip();
}

static int run_instruction_sets(Device *device, const Options *options) {
    int failures = 0;
    for (InstructionSet isa = ISA_PORTABLE; isa <= ISA_AVX512_BF16; isa++) {
        if (isa <= cpu_get_best_isa()) {
            ((Cpu *)device->state)->isa = isa;
            failures += run_cases(device, options, cpu_get_isa_name(isa));
        } else {
            const struct CMUnitTest unsupported[] = {
                {.name = cpu_get_isa_name(isa), .test_func = skip_test}};
            failures +=
                cmocka_run_group_tests_name("not on this CPU", unsupported, nullptr, nullptr);
        }
    }
    return failures;
}

int main(int argc, char **argv) {
    Options options = parse_options(argc, argv);
    Device *device = device_open(options.request);
    if (device->is_hopper && !options.portable)
        enable_hopper_kernels(device);
    allocate_workspace(device, options.poisoned);
    int failures = device->kind == DEVICE_CPU ? run_instruction_sets(device, &options)
                                              : run_cases(device, &options, device->description);
    device_release(device, device->workspace);
    device_close(device);
    return failures > 0;
}
