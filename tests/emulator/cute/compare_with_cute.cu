/* Compares two things with CuTe, NVIDIA's own description of wgmma's operands: the emulator's
 * descriptor decoding and fragment layouts, and the descriptors and addresses of SharedTile.
 * Prints a line for each comparison, and exits with 1 if any has a mismatch. */
#include "kernels/cuda/sm90/tile.cuh"
#include "tests/emulator/sm90/layouts.h"

#include <cute/arch/util.hpp>

namespace {

/* CuTe swizzles pointers, so this is aligned like the start of a block's shared memory. */
alignas(1024) char host_shared_memory[227 << 10];

uint32_t get_shared_offset(const void *pointer) {
    return static_cast<uint32_t>(static_cast<const char *>(pointer) - host_shared_memory);
}

} // namespace

/* CuTe's own works only in device code. */
#define cast_smem_ptr_to_uint get_shared_offset
namespace cute {
using ::get_shared_offset;
}

#include <cute/tensor.hpp>

#include <cute/atom/mma_traits_sm90_gmma.hpp>

namespace {

namespace gmma = cute::SM90::GMMA;
using cute::Int;
using Element = cute::bfloat16_t;

constexpr uint32_t TILE_ADDRESS = 3 << 10;

bool has_any_mismatch;

/* Prints its counts when it goes out of scope. */
struct Comparison {
    std::string name;
    int count = 0, mismatch_count = 0;

    void expect_equal(uint32_t actual, uint32_t expected) {
        count++;
        mismatch_count += actual != expected;
    }

    ~Comparison() {
        printf("%s: %d of %d differ\n", name.c_str(), mismatch_count, count);
        has_any_mismatch |= mismatch_count > 0;
    }
};

/* An (MN, K) tensor at TILE_ADDRESS. Atoms repeat first across the contiguous dimension, which
 * makes panels. */
template <class Atom, Major MAJOR, int MN, int K> auto make_cute_tile() {
    using Order = std::conditional_t<MAJOR == K_MAJOR, cute::Step<Int<1>, Int<2>>,
                                     cute::Step<Int<2>, Int<1>>>;
    return cute::make_tensor(
        cute::make_smem_ptr(reinterpret_cast<Element *>(host_shared_memory + TILE_ADDRESS)),
        cute::tile_to_shape(Atom{}, cute::Shape<Int<MN>, Int<K>>{}, Order{}));
}

/* Calls visit(operand, CuTe's descriptor, first, step) for each (WIDTH, 16) operand in `tile`. */
template <Major MAJOR, int WIDTH> void for_each_operand(auto tile, auto visit) {
    constexpr gmma::Major CUTE_MAJOR = MAJOR == K_MAJOR ? gmma::Major::K : gmma::Major::MN;
    for (int first = 0; first < cute::size<0>(tile); first += WIDTH)
        for (int step = 0; step < cute::size<1>(tile) / WGMMA_K; step++) {
            auto operand = cute::local_tile(tile, cute::Shape<Int<WIDTH>, Int<WGMMA_K>>{},
                                            cute::make_coord(first / WIDTH, step));
            cute::GmmaDescriptor descriptor = gmma::make_gmma_desc<CUTE_MAJOR>(operand);
            visit(operand, MatrixDescriptor{descriptor.reg32_[0], descriptor.reg32_[1]}, first,
                  step);
        }
}

template <class Atom, Major MAJOR> void compare_decoding(const char *name) {
    Comparison comparison = {std::string("emulator descriptor ") + name};
    for_each_operand<MAJOR, 128>(
        make_cute_tile<Atom, MAJOR, 256, 128>(), [&](auto operand, auto descriptor, int, int) {
            emulator::OperandLayout layout = emulator::decode_descriptor(descriptor);
            for (int mn = 0; mn < cute::size<0>(operand); mn++)
                for (int k = 0; k < WGMMA_K; k++)
                    comparison.expect_equal(emulator::compute_operand_address(layout, MAJOR, mn, k),
                                            get_shared_offset(&operand(mn, k)));
        });
}

/* CuTe maps (thread, value) to a column-major index in 64 rows. */
void compare_fragments(const char *name, auto layout) {
    Comparison comparison = {std::string("emulator fragment ") + name};
    for (int thread = 0; thread < cute::size<0>(layout); thread++)
        for (int value = 0; value < cute::size<1>(layout); value++) {
            auto [row, column] = emulator::get_fragment_index(thread, value);
            comparison.expect_equal(row + WGMMA_M * column, layout(thread, value));
        }
}

template <Major MAJOR, int WIDTH>
void compare_descriptors(auto tile, auto cute_tile, std::string name) {
    Comparison comparison = {name + (MAJOR == K_MAJOR ? " K-major " : " MN-major ") +
                             std::to_string(WIDTH)};
    /* An MN-major operand of one panel has no use for the leading offset, and CuTe sets 0. */
    uint32_t mask = MAJOR == MN_MAJOR && WIDTH == PANEL_COLUMNS ? 0xc000ffff : ~0U;
    for_each_operand<MAJOR, WIDTH>(cute_tile, [&](auto, auto expected, int first, int step) {
        MatrixDescriptor actual = tile.template describe<MAJOR>(step, first);
        comparison.expect_equal(actual.low & mask, expected.low & mask);
        comparison.expect_equal(actual.high, expected.high);
    });
}

template <int ROWS, int COLUMNS> void compare_shared_tile() {
    std::string name = "SharedTile<" + std::to_string(ROWS) + ", " + std::to_string(COLUMNS) + ">";
    SharedTile<ROWS, COLUMNS> tile = {TILE_ADDRESS};
    auto k_major = make_cute_tile<gmma::Layout_K_SW128_Atom<Element>, K_MAJOR, ROWS, COLUMNS>();
    auto mn_major = make_cute_tile<gmma::Layout_MN_SW128_Atom<Element>, MN_MAJOR, COLUMNS, ROWS>();
    compare_descriptors<K_MAJOR, WGMMA_M>(tile, k_major, name);
    compare_descriptors<MN_MAJOR, WGMMA_M>(tile, mn_major, name);
    if constexpr (ROWS > WGMMA_M)
        compare_descriptors<K_MAJOR, ROWS>(tile, k_major, name);
    if constexpr (COLUMNS > WGMMA_M)
        compare_descriptors<MN_MAJOR, COLUMNS>(tile, mn_major, name);

    Comparison comparison = {name + " chunks"};
    for (int row = 0; row < ROWS; row++)
        for (int chunk = 0; chunk < COLUMNS / 8; chunk++) {
            uint32_t address = tile.get_chunk_address(row, chunk);
            comparison.expect_equal(address, get_shared_offset(&k_major(row, 8 * chunk)));
            comparison.expect_equal(address, get_shared_offset(&mn_major(8 * chunk, row)));
        }
}

} // namespace

int main() {
    compare_decoding<gmma::Layout_K_INTER_Atom<Element>, K_MAJOR>("K_INTER");
    compare_decoding<gmma::Layout_K_SW32_Atom<Element>, K_MAJOR>("K_SW32");
    compare_decoding<gmma::Layout_K_SW64_Atom<Element>, K_MAJOR>("K_SW64");
    compare_decoding<gmma::Layout_K_SW128_Atom<Element>, K_MAJOR>("K_SW128");
    compare_decoding<gmma::Layout_MN_INTER_Atom<Element>, MN_MAJOR>("MN_INTER");
    compare_decoding<gmma::Layout_MN_SW32_Atom<Element>, MN_MAJOR>("MN_SW32");
    compare_decoding<gmma::Layout_MN_SW64_Atom<Element>, MN_MAJOR>("MN_SW64");
    compare_decoding<gmma::Layout_MN_SW128_Atom<Element>, MN_MAJOR>("MN_SW128");

    compare_fragments("ALayout_64x16", gmma::ALayout_64x16{});
    compare_fragments("CLayout_64x64", gmma::CLayout_64xN<64>{});
    compare_fragments("CLayout_64x128", gmma::CLayout_64xN<128>{});
    compare_fragments("CLayout_64x192", gmma::CLayout_64xN<192>{});
    compare_fragments("CLayout_64x256", gmma::CLayout_64xN<256>{});

    compare_shared_tile<64, 64>();
    compare_shared_tile<64, 128>();
    compare_shared_tile<128, 64>();
    compare_shared_tile<128, 128>();
    compare_shared_tile<64, 256>();
    compare_shared_tile<256, 64>();
    return has_any_mismatch;
}
