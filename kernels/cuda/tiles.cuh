/* GEMMs on tensor cores by mma.sync: bf16 tiles in shared memory, and a warp's fp32 accumulator in
 * registers. Loops have constant bounds and are unrolled, so that arrays stay in registers. */
#pragma once

#include "kernels/cuda/cuda.cuh"
#include "kernels/cuda/ptx.cuh"

/* A warp's (ROWS, COLS) matrix, distributed over its lanes in mma.sync's accumulator layout. A lane
 * holds the elements (r, c), for r < LANE_ROWS and c < LANE_COLS, and four neighbouring lanes share
 * a row. */
template <int ROWS, int COLS> struct Accumulator {
    static constexpr int LANE_ROWS = ROWS / 8, LANE_COLS = COLS / 4;
    float fragments[ROWS / 16][COLS / 8][4] = {};

    /* The element (r, c) is in row get_lane_row() + get_row_offset(r) and column get_lane_col() +
     * get_col_offset(c). The second terms are constants. Added last, they become immediates and
     * need no registers. */
    static __device__ int get_lane_row() { return get_lane_index() / 4; }
    static __device__ int get_lane_col() { return get_lane_index() % 4 * 2; }
    static __device__ int get_row_offset(int r) { return 8 * r; }
    static __device__ int get_col_offset(int c) { return 8 * (c / 2) + c % 2; }

    __device__ float &operator()(int r, int c) {
        return fragments[r / 2][c / 2][2 * (r % 2) + c % 2];
    }

    __device__ float operator()(int r, int c) const {
        return fragments[r / 2][c / 2][2 * (r % 2) + c % 2];
    }

    /* The elements c and c + 1, in bf16. */
    __device__ uint32_t pack_pair(int r, int c) const {
        return pack_bf16x2((*this)(r, c), (*this)(r, c + 1));
    }

    /* As the A operand of a GEMM, directly from registers. */
    __device__ __forceinline__ void load_a(uint32_t (&a)[4], int mn, int k) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = pack_pair(mn / 8 + i % 2, k / 4 + 2 * (i / 2));
    }
};

/* A (ROWS, COLS) bf16 matrix in shared memory, kept as panels of 64 columns. A panel's row is eight
 * 16-byte chunks and covers all banks once. Chunk c of row r is swizzled to index c ^ (r % 8), so
 * that a chunk of eight successive rows, which is what ldmatrix reads at a time, covers them once
 * too. */
template <int ROWS, int COLS> struct Tile {
    static constexpr int PANEL_COLS = 64, ROW_BYTES = 128, BYTES = ROWS * COLS * 2;
    static_assert(ROWS % 16 == 0 && COLS % PANEL_COLS == 0, "a tile is made of whole panels");
    uint32_t start; /* 128-byte aligned */

    __device__ uint32_t end() const { return start + BYTES; }

    static __device__ uint32_t get_offset(uint32_t row, uint32_t col) {
        return (col / PANEL_COLS * ROWS + row) * ROW_BYTES +
               ((col % PANEL_COLS * 2) ^ (row % 8 * 16));
    }

    /* The address `rows` below and `cols` to the right of an offset. Both are constants, so this
     * costs at most an XOR. `rows` is a multiple of 8, and `cols` has no bit in common with the
     * column of `base`. */
    __device__ uint32_t get_address(uint32_t base, int rows, int cols) const {
        return start + (base ^ (cols % PANEL_COLS * 2)) +
               (cols / PANEL_COLS * ROWS + rows) * ROW_BYTES;
    }

    /* The block's THREADS start to copy the rows [first, end) of a matrix of `cols` columns, and
     * fill the rest of the tile with zeros. */
    template <int THREADS>
    __device__ __forceinline__ void load_async(const bf16 *matrix, uint32_t row_bytes, int first,
                                               int end, int cols) const {
        constexpr int ROWS_PER_ITERATION = THREADS / 8;
        static_assert(ROWS % ROWS_PER_ITERATION == 0, "every thread copies as many chunks");
        int row = static_cast<int>(threadIdx.x / 8), col = static_cast<int>(threadIdx.x % 8 * 8);
#pragma unroll
        for (int row_offset = 0; row_offset < ROWS; row_offset += ROWS_PER_ITERATION) {
            uint32_t source_row = first + row_offset + row;
            const char *source =
                reinterpret_cast<const char *>(matrix + col) + uint64_t{source_row} * row_bytes;
#pragma unroll
            for (int col_offset = 0; col_offset < COLS; col_offset += PANEL_COLS)
                cp_async_16(get_address(get_offset(row, col), row_offset, col_offset),
                            source + col_offset * sizeof(bf16),
                            source_row < static_cast<uint32_t>(end) && col < cols - col_offset);
        }
    }

    /* A warp rounds its accumulator into the tile at (row, col), which are multiples of M and N. */
    template <int M, int N>
    __device__ __forceinline__ void store(const Accumulator<M, N> &accumulator, int row,
                                          int col) const {
        uint32_t lane_offset =
            get_offset(row + accumulator.get_lane_row(), col + accumulator.get_lane_col());
#pragma unroll
        for (int r = 0; r < accumulator.LANE_ROWS; r++)
#pragma unroll
            for (int c = 0; c < accumulator.LANE_COLS; c += 2)
                store_shared(get_address(lane_offset, accumulator.get_row_offset(r),
                                         accumulator.get_col_offset(c)),
                             accumulator.pack_pair(r, c));
    }
};

/* A tile as a GEMM operand. `k` is the reduction index, and `mn` is the other index. */
template <class T, bool IS_K_ALONG_ROWS> struct Operand {
    T tile;
    int first_mn; /* a multiple of the GEMM's M or N */

    /* Loads the (16, 16) block at (mn, k) as four (8, 8) matrices. mma.sync expects `mn` to vary
     * fastest among them for an A operand, and `k` for a B operand. */
    template <bool IS_MN_FIRST>
    __device__ __forceinline__ void load(uint32_t (&fragment)[4], int mn, int k) const {
        int lane = get_lane_index(), fast = lane / 8 % 2 * 8, slow = lane / 16 * 8;
        int lane_mn = first_mn + (IS_MN_FIRST ? fast : slow);
        int lane_k = IS_MN_FIRST ? slow : fast;
        if (IS_K_ALONG_ROWS)
            ldmatrix_x4_trans(fragment,
                              tile.get_address(T::get_offset(lane_k + lane % 8, lane_mn), k, mn));
        else
            ldmatrix_x4(fragment,
                        tile.get_address(T::get_offset(lane_mn + lane % 8, lane_k), mn, k));
    }

    __device__ __forceinline__ void load_a(uint32_t (&a)[4], int mn, int k) const {
        load<true>(a, mn, k);
    }

    __device__ __forceinline__ void load_b(uint32_t (&b)[4], int mn, int k) const {
        load<false>(b, mn, k);
    }
};

/* The rows, or the columns, of a tile from `first` on, as the vectors that `warp_gemm` takes. */
template <class T> __device__ Operand<T, false> make_row_operand(T tile, int first = 0) {
    return {tile, first};
}

template <class T> __device__ Operand<T, true> make_column_operand(T tile, int first = 0) {
    return {tile, first};
}

/* accumulator(i, j) += the dot product of a_operand's vector i and b_operand's vector j, of length
 * K. */
template <int K, int M, int N, class OperandA, class OperandB>
__device__ __forceinline__ void warp_gemm(Accumulator<M, N> &accumulator, const OperandA &a_operand,
                                          const OperandB &b_operand) {
#pragma unroll
    for (int k = 0; k < K; k += 16) {
        uint32_t a[M / 16][4];
#pragma unroll
        for (int m = 0; m < M / 16; m++)
            a_operand.load_a(a[m], 16 * m, k);
#pragma unroll
        for (int n = 0; n < N / 16; n++) {
            uint32_t b[4];
            b_operand.load_b(b, 16 * n, k);
#pragma unroll
            for (int m = 0; m < M / 16; m++) {
                mma_16x8x16(accumulator.fragments[m][2 * n], a[m], b[0], b[1]);
                mma_16x8x16(accumulator.fragments[m][2 * n + 1], a[m], b[2], b[3]);
            }
        }
    }
}

/* Waits until the block's cp.async loads have completed, and all warps have finished their accesses
 * to shared memory. */
__device__ __forceinline__ void wait_for_tiles() {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
}
