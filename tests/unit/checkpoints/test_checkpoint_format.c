#include "checkpoints/checksum.h"
#include "checkpoints/format.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* The values are those of libxxhash 0.8.1. */
static void checksum_is_xxh64(void **state) {
    (void)state;
    static const struct {
        int64_t bytes;
        uint64_t value;
    } test_vectors[] = {{0, 0xef46db3751d8e999U},   {3, 0x5dcef3c6109ca4cfU},
                        {4, 0x001a92de7e9e8246U},   {31, 0xb06ef91b45fba0fbU},
                        {32, 0x668702b9c5fbf5ecU},  {79, 0x4773c79f41bfbf47U},
                        {1000, 0xad3f18e9054401b8U}};
    unsigned char data[1000];
    for (int i = 0; i < COUNT_OF(data); i++)
        data[i] = (unsigned char)(i * 37 + 200);
    for (int i = 0; i < COUNT_OF(test_vectors); i++)
        assert_int_equal(compute_checksum(data, test_vectors[i].bytes), test_vectors[i].value);
}

/* Whether the three regions tile a 4 x 6 tensor. */
static bool do_regions_tile(TensorRegion a, TensorRegion b, TensorRegion c) {
    StoredTensor tensor = {.rows = 4, .cols = 6, .shards = {0, 3}};
    ShardRecord shards[] = {{.region = a, .block_rows = 1},
                            {.region = b, .block_rows = 1},
                            {.region = c, .block_rows = 1}};
    return do_shards_tile_tensor(&tensor, shards);
}

static void tiling_requires_each_element_exactly_once(void **state) {
    (void)state;
    TensorRegion left = {{0, 4}, {0, 2}}, top = {{0, 2}, {2, 4}}, bottom = {{2, 2}, {2, 4}};
    assert_true(do_regions_tile(left, top, bottom));
    assert_true(do_regions_tile(bottom, left, top));
    assert_false(do_regions_tile(left, top, top));
    assert_false(do_regions_tile(left, top, (TensorRegion){{2, 1}, {2, 4}}));
    assert_false(do_regions_tile(left, top, (TensorRegion){{3, 2}, {2, 4}}));
    assert_false(do_regions_tile(left, top, (TensorRegion){{2, 2}, {1, 4}}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(checksum_is_xxh64),
        cmocka_unit_test(tiling_requires_each_element_exactly_once),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
