/* Runs a candidate attention, cuDNN's or Hopper's, and the portable kernel on the same inputs. */
#pragma once

#include "kernels/cuda/comparison.cuh"

#include <vector>

using Intervals = std::vector<int32_t>;

/* Appends a document whose last query sees all of its keys. */
void add_document(Intervals *key_ranges, int64_t query_count, int64_t key_count, bool is_causal);

struct AttentionComparison {
    enum Side { PORTABLE, CANDIDATE, SIDE_COUNT };
    enum Result { OUT, LSE, DQ, DK, DV, RESULT_COUNT };

    Device *device;
    AttentionParams
        attention; /* the candidate's; the portable kernel gets no host_key_ranges or tiles */
    Tensor dout, rounded_out, softmax_delta, scratch;
    Tensor results[SIDE_COUNT][RESULT_COUNT];

    /* For shape.tokens queries, and as many keys. */
    void allocate_buffers(Arena *arena, AttentionShape shape);
    void randomize_inputs() const;

    /* Queries past those of `key_ranges` see nothing. It must outlive the runs. */
    void set_intervals(Intervals *key_ranges);

    /* Both passes. The log-sum-exp starts at 0, not -infinity, so that merging is tested too. The
     * backward pass takes the portable forward pass's statistics, so that side must run first. */
    void run(Side side) const;

    /* The forward pass again, as the only block. Replaces the output, not the log-sum-exp. */
    void run_single_block_forward(Side side) const;

    /* The name of the first result in which the sides disagree, or null. */
    const char *find_mismatch() const;
};
