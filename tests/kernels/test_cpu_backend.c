/* The parts of the CPU backend that the kernel cases do not cover: free host memory, the denormal
 * mode, and the bf16 GEMM that oneDNN runs on CPUs with AMX. */
#include "base/heap.h"
#include "base/strings.h"
#include "kernels/cpu/memory.h"
#include "tests/kernels/cases.h"

#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int make_directory(void **state) {
    *state = duplicate_string("groups-XXXXXX");
    return mkdtemp(*state) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int remove_directory(void **state) {
    int status = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

static void write_file(const char *directory, const char *name, const char *text) {
    char *path = format_string("%s/%s", directory, name);
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        (void)mkdir(path, 0700); /* it may be there already; if not, fopen fails */
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    free(path);
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int64_t read_cgroup_free_bytes(const char *directory) {
    char *membership = format_string("%s/membership", directory);
    int64_t free_bytes = get_cgroup_free_bytes(membership, directory);
    free(membership);
    return free_bytes;
}

static void test_cgroup_v2_uses_ancestor_limit_and_excludes_page_cache(void **state) {
    write_file(*state, "membership", "0::/job/step\n");
    write_file(*state, "job/step/memory.max", "max\n");
    write_file(*state, "job/memory.max", "9000000000\n");
    write_file(*state, "job/memory.stat", "anon_thp 7\nanon 1000000000\nfile 7000000000\n");
    assert_int_equal(read_cgroup_free_bytes(*state), 8000000000);
    write_file(*state, "job/step/memory.max", "500\n");
    assert_int_equal(read_cgroup_free_bytes(*state), 500);
}

/* A container sees its own group at the root of the mount, under the host's name for it. */
static void test_cgroup_v1_uses_container_limit(void **state) {
    write_file(*state, "membership", "5:cpu:/other\n4:memory:/docker/abc\n0::/\n");
    write_file(*state, "memory/memory.limit_in_bytes", "4096\n");
    write_file(*state, "memory/memory.stat", "rss 1\ntotal_rss 96\ntotal_rss_huge 0\n");
    assert_int_equal(read_cgroup_free_bytes(*state), 4000);
}

static void test_missing_cgroup_has_no_limit(void **state) {
    assert_int_equal(read_cgroup_free_bytes(*state), INT64_MAX);
    write_file(*state, "membership", "0::/\n");
    assert_int_equal(read_cgroup_free_bytes(*state), INT64_MAX);
}

static Device *open_cpu(int local_rank_count) {
    return device_open((DeviceRequest){
        .kind = DEVICE_CPU, .thread_count = 2, .local_rank_count = local_rank_count});
}

static void test_free_bytes_are_divided_among_local_ranks(void **state) {
    (void)state;
    Device *single_rank = open_cpu(1), *many_ranks = open_cpu(64);
    int64_t node_bytes = device_get_free_bytes(single_rank);
    assert_in_range(device_get_free_bytes(many_ranks), node_bytes / 128, node_bytes / 32);
    device_close(single_rank);
    device_close(many_ranks);
}

static void *fail_allocation(Device *device, int64_t bytes) {
    (void)device, (void)bytes;
    return nullptr;
}

static void test_failed_pinned_allocation_exits_except_in_try_variant(void **state) {
    (void)state;
    Device full = {.runtime = &(Runtime){.allocate_pinned = fail_allocation}};
    assert_null(device_try_allocate_pinned(&full, 1024));
    pid_t child = fork();
    if (child == 0) {
        device_allocate_pinned(&full, 1024);
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(WEXITSTATUS(status), EXIT_RUNTIME_ERROR);
}

static void test_denormals_flush_only_inside_kernels(void **state) {
    (void)state;
#ifndef __x86_64__
    skip();
#endif
    constexpr int COUNT = 1 << 16;
    Device *device = open_cpu(1);
    float *values = NEW(float, COUNT);
    Tensor x = make_tensor_view(values, FP32, 1, COUNT);
    volatile float tiny = 1e-40F;
    fill_tensor(device, x, tiny);
    add_tensors(device, x, x, x);
    assert_true(values[0] == 0 && values[COUNT - 1] == 0);
    assert_true(tiny + tiny > 0);
    free(values);
    device_close(device);
}

static void test_bf16_gemm_with_amx_matches_reference(void **state) {
    (void)state;
    if (cpu_get_best_isa() != ISA_AVX512_BF16)
        skip();
    Device *device = open_cpu(1);
    ((Cpu *)device->state)->has_amx = true;
    device->workspace = device_allocate(device, device->workspace_bytes);
    REQUIRE(device->workspace);
    KernelFixture fixture = {.device = device,
                             .shape = {.rows = 130, .cols = 96, .depth = 70},
                             .type = BF16,
                             .layout = STRIDED};
    check_linear(&fixture);
    fixture_expect_unmodified(&fixture);
    fixture_release(&fixture);
    device_release(device, device->workspace);
    device_close(device);
}

int main(void) {
#define IN_DIRECTORY(test) cmocka_unit_test_setup_teardown(test, make_directory, remove_directory)
    const struct CMUnitTest tests[] = {
        IN_DIRECTORY(test_cgroup_v2_uses_ancestor_limit_and_excludes_page_cache),
        IN_DIRECTORY(test_cgroup_v1_uses_container_limit),
        IN_DIRECTORY(test_missing_cgroup_has_no_limit),
        cmocka_unit_test(test_free_bytes_are_divided_among_local_ranks),
        cmocka_unit_test(test_failed_pinned_allocation_exits_except_in_try_variant),
        cmocka_unit_test(test_denormals_flush_only_inside_kernels),
        cmocka_unit_test(test_bf16_gemm_with_amx_matches_reference),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
