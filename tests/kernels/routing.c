/* A router: top-k selection, the sort of its assignments, and its gradient. */
#include "tests/kernels/cases.h"

#include "kernels/experts.h"

#include <math.h>

/* The sequences of a micro-batch have unequal lengths. Of part_count + 1, the second is empty. */
static Routing make_routing(KernelFixture *fixture) {
    int64_t tokens = fixture->shape.rows, unpadded_count = tokens - fixture->shape.padding;
    int64_t k = fixture->shape.top_k;
    double *rows = allocate_host_array(fixture, tokens);
    for (int64_t token = 0; token < tokens; token++) {
        int64_t part = token < unpadded_count ? token * token * fixture->shape.part_count /
                                                    (unpadded_count * unpadded_count)
                                              : -1;
        rows[token] = (double)(part + (part > 0));
    }
    Routing routing = {.sequence_indices = set_values(
                           fixture, allocate_contiguous(fixture, INT32, tokens, 1), rows)};
    routing.scores = allocate_contiguous(fixture, FP32, tokens, fixture->shape.experts);
    routing.expert_indices = allocate_contiguous(fixture, INT32, tokens, k);
    routing.weights = allocate_contiguous(fixture, FP32, tokens, k);
    routing.permuted_indices = allocate_contiguous(fixture, INT32, tokens, k);
    return routing;
}

static double draw_logit(KernelFixture *fixture, int64_t token, int64_t expert) {
    double random = make_random_array(fixture, 1, fixture->shape.deviation)[0];
    switch (fixture->shape.router) {
    case ZEROS:
        return 0;
    case TIED:
        return (double)draw_integer(fixture, 3);
    case SKEWED:
        return expert + fixture->shape.top_k < fixture->shape.experts ? -fabs(random) - 2 : 2;
    case WITH_NANS:
        return draw_integer(fixture, 1 + token % 4) == 0 ? NAN : random;
    default:
        return random;
    }
}

/* Padding has NaN logits, which must not propagate. */
static const double *set_logits(KernelFixture *fixture, Tensor scores) {
    int64_t experts = scores.cols, unpadded_count = scores.rows - fixture->shape.padding;
    double *logits = allocate_host_array(fixture, get_element_count(scores));
    for (int64_t i = 0; i < get_element_count(scores); i++)
        logits[i] =
            i < unpadded_count * experts ? draw_logit(fixture, i / experts, i % experts) : NAN;
    return read_values(fixture, set_values(fixture, scores, logits));
}

static double sum_values(const double *values, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += values[i];
    return total;
}

/* A score without the softmax denominator. */
static double compute_raw_score(Routing routing, double logit) {
    return routing.sigmoid ? 1 / (1 + exp(-logit)) : exp(logit);
}

static double *compute_reference_scores(KernelFixture *fixture, Routing routing,
                                        const double *logits) {
    int64_t experts = routing.scores.cols;
    double *expected = allocate_host_array(fixture, get_element_count(routing.scores));
    for (int64_t first = 0; first < get_element_count(routing.scores); first += experts) {
        for (int64_t i = first; i < first + experts; i++)
            expected[i] = compute_raw_score(routing, logits[i]);
        double total = routing.sigmoid ? 1 : sum_values(expected + first, experts);
        for (int64_t i = first; i < first + experts; i++)
            expected[i] /= total;
    }
    return expected;
}

/* Uses the rounded scores, so that near-ties have one expected result. */
static void check_expert_indices(KernelFixture *fixture, Routing routing, Tensor bias) {
    int64_t experts = routing.scores.cols, k = routing.expert_indices.cols;
    int64_t unpadded_count = routing.sequence_indices.rows - fixture->shape.padding;
    const double *biases =
        bias.data ? read_values(fixture, bias) : allocate_host_array(fixture, experts);
    double *biased_scores = read_result(fixture, routing.scores);
    double *expected = allocate_host_array(fixture, get_element_count(routing.expert_indices));
    for (int64_t i = 0; i < unpadded_count * experts; i++)
        biased_scores[i] =
            isnan(biased_scores[i]) ? -1000 : (float)(biased_scores[i] + biases[i % experts]);
    for (int64_t assignment = 0; assignment < get_element_count(routing.expert_indices);
         assignment++) {
        double *token_scores = biased_scores + assignment / k * experts;
        int64_t best = 0;
        for (int64_t expert = 1; expert < experts; expert++)
            best = token_scores[expert] > token_scores[best] ? expert : best;
        token_scores[best] = -INFINITY;
        expected[assignment] = assignment < unpadded_count * k ? (double)best : -1;
    }
    expect_exactly(fixture, "expert_indices", routing.expert_indices, expected);
}

static void check_weights(KernelFixture *fixture, Routing routing) {
    int64_t experts = routing.scores.cols, k = routing.expert_indices.cols;
    int64_t assignment_count = (routing.sequence_indices.rows - fixture->shape.padding) * k;
    const double *scores = read_values(fixture, routing.scores);
    const double *expert_indices = read_values(fixture, routing.expert_indices);
    double *selected = allocate_host_array(fixture, assignment_count);
    double *expected = allocate_host_array(fixture, routing.sequence_indices.rows * k);
    for (int64_t assignment = 0; assignment < assignment_count; assignment++)
        selected[assignment] =
            scores[assignment / k * experts + (int64_t)expert_indices[assignment]];
    for (int64_t assignment = 0; assignment < assignment_count; assignment++)
        expected[assignment] =
            selected[assignment] /
            (routing.renormalize ? sum_values(selected + assignment / k * k, k) : 1);
    expect_close(fixture, "weights", routing.weights, expected);
}

/* Returns the counts. */
static Tensor check_sort(KernelFixture *fixture, Routing routing) {
    int64_t experts = routing.scores.cols,
            assignment_count = get_element_count(routing.expert_indices);
    int64_t next = 0;
    Tensor offsets = allocate_contiguous(fixture, INT32, experts + 1, 1);
    Tensor counts = allocate_contiguous(fixture, FP32, fixture->shape.part_count + 1, experts);
    const double *expert_indices = read_values(fixture, routing.expert_indices);
    const double *rows = read_values(fixture, routing.sequence_indices);
    double *permuted_indices = allocate_host_array(fixture, assignment_count),
           *starts = allocate_host_array(fixture, experts + 1);
    double *expected_counts = allocate_host_array(fixture, get_element_count(counts));
    for (int64_t assignment = 0; assignment < assignment_count; assignment++)
        permuted_indices[assignment] = -1;
    for (int64_t expert = 0; expert < experts; expert++) {
        for (int64_t assignment = 0; assignment < assignment_count; assignment++)
            if (expert_indices[assignment] == (double)expert) {
                permuted_indices[assignment] = (double)next++;
                expected_counts[(int64_t)rows[assignment / routing.expert_indices.cols] * experts +
                                expert]++;
            }
        starts[expert + 1] = (double)next;
    }
    sort_assignments(fixture->device, routing, offsets, counts);
    expect_exactly(fixture, "permuted_indices", routing.permuted_indices, permuted_indices);
    expect_exactly(fixture, "offsets", offsets, starts);
    expect_exactly(fixture, "counts", counts, expected_counts);
    return counts;
}

/* The inputs of one token's loss. Its expert indices are fixed. */
typedef struct {
    Routing routing;
    double *raw_scores;
    const double *expert_indices, *dweights, *counts;
    double scale;
} Token;

static double compute_balance_loss(Token token) {
    int64_t experts = token.routing.scores.cols;
    double dot = 0;
    for (int64_t expert = 0; expert < experts; expert++)
        dot += token.counts[expert] * token.raw_scores[expert];
    return (double)experts * dot / sum_values(token.counts, experts) /
           sum_values(token.raw_scores, experts);
}

static double compute_loss_with_logit(Token token, int64_t expert, double logit) {
    double saved_score = token.raw_scores[expert], dot = 0, selected = 0;
    token.raw_scores[expert] = compute_raw_score(token.routing, logit);
    for (int64_t assignment = 0; assignment < token.routing.expert_indices.cols; assignment++) {
        double score = token.raw_scores[(int64_t)token.expert_indices[assignment]];
        dot += token.dweights[assignment] * score;
        selected += score;
    }
    double all =
        token.routing.sigmoid ? 1 : sum_values(token.raw_scores, token.routing.scores.cols);
    double loss = dot / (token.routing.renormalize ? selected : all);
    loss += token.scale * compute_balance_loss(token);
    token.raw_scores[expert] = saved_score;
    return loss;
}

/* Against central differences. The bound is absolute, because the gradient may be zero. */
static void check_token(Token token, const double *logits, const double *dlogits) {
    const double step = 1e-4;
    double bound = 2e-6 * (1 + token.scale * compute_balance_loss(token));
    for (int64_t expert = 0; expert < token.routing.scores.cols; expert++) {
        double difference = compute_loss_with_logit(token, expert, logits[expert] + step) -
                            compute_loss_with_logit(token, expert, logits[expert] - step);
        if (!(fabs(dlogits[expert] - difference / (2 * step)) <= bound))
            fail_msg("expert %d has gradient %.9g, expected %.9g", (int)expert, dlogits[expert],
                     difference / (2 * step));
    }
}

static Tensor make_dlog_weights(KernelFixture *fixture, Routing routing, const double *dweights) {
    int64_t assignment_count = get_element_count(routing.permuted_indices);
    int64_t unpadded_count =
        assignment_count - fixture->shape.padding * routing.permuted_indices.cols;
    const double *weights = read_values(fixture, routing.weights);
    const double *permuted_indices = read_values(fixture, routing.permuted_indices);
    double *sorted = allocate_host_array(fixture, unpadded_count);
    for (int64_t assignment = 0; assignment < unpadded_count; assignment++)
        sorted[(int64_t)permuted_indices[assignment]] = weights[assignment] * dweights[assignment];
    Tensor dlog_weights = allocate_contiguous(fixture, FP32, assignment_count, 1);
    set_values(fixture, slice_rows(dlog_weights, 0, unpadded_count), sorted);
    return dlog_weights;
}

static void check_backward(KernelFixture *fixture, Routing routing, const double *logits,
                           BalanceLossParams balance) {
    int64_t tokens = routing.sequence_indices.rows,
            unpadded_count = tokens - fixture->shape.padding;
    int64_t experts = routing.scores.cols, k = routing.expert_indices.cols;
    const double *dweights = make_random_array(fixture, tokens * k, 1);
    routing_backward(fixture->device, routing, make_dlog_weights(fixture, routing, dweights),
                     balance);
    const double *dlogits = read_result(fixture, routing.scores);
    const double *rows = read_values(fixture, routing.sequence_indices);
    const double *expert_indices = read_values(fixture, routing.expert_indices);
    const double *counts = read_values(fixture, balance.counts);
    double *raw_scores = allocate_host_array(fixture, experts),
           *losses = allocate_host_array(fixture, tokens);
    for (int64_t i = 0; i < unpadded_count; i++) {
        for (int64_t expert = 0; expert < experts; expert++)
            raw_scores[expert] = compute_raw_score(routing, logits[i * experts + expert]);
        Token token = {routing,
                       raw_scores,
                       expert_indices + i * k,
                       dweights + i * k,
                       counts + (int64_t)rows[i] * experts,
                       balance.scale};
        losses[i] = compute_balance_loss(token);
        check_token(token, logits + i * experts, dlogits + i * experts);
    }
    expect_close(fixture, "losses", balance.losses, losses);
    expect_exactly(fixture, "padding's gradient",
                   slice_rows(routing.scores, unpadded_count, tokens - unpadded_count),
                   allocate_host_array(fixture, (tokens - unpadded_count) * experts));
}

static void check_one_router(KernelFixture *fixture, Routing routing, Tensor bias,
                             float balance_scale) {
    int64_t tokens = routing.sequence_indices.rows;
    bool finite = fixture->shape.router != WITH_NANS;
    const double *logits = set_logits(fixture, routing.scores);
    select_top_k_experts(fixture->device, routing, bias);
    check_expert_indices(fixture, routing, bias);
    Tensor counts = check_sort(fixture, routing);
    if (!finite) {
        /* The training step detects divergence from a NaN loss. */
        assert_true(isnan(read_result(fixture, routing.weights)[0]));
        return;
    }
    expect_close(fixture, "scores", slice_rows(routing.scores, 0, tokens - fixture->shape.padding),
                 compute_reference_scores(fixture, routing, logits));
    check_weights(fixture, routing);
    fixture_expect_unmodified(fixture);
    BalanceLossParams balance = {allocate_contiguous(fixture, FP32, tokens, 1), counts,
                                 balance_scale};
    check_backward(fixture, routing, logits, balance);
}

/* Pairwise coverage: any two of the four options occur in all four combinations. */
void check_routing(KernelFixture *fixture) {
    static const struct {
        bool sigmoid, renormalize, bias, balance;
    } routers[] = {{0, 0, 0, 0}, {0, 1, 1, 1}, {1, 0, 1, 1}, {1, 1, 0, 1}, {1, 1, 1, 0}};
    Tensor bias =
        set_random(fixture, allocate_contiguous(fixture, FP32, fixture->shape.experts, 1), 0.1);
    for (int i = 0; i < COUNT_OF(routers); i++) {
        Routing routing = make_routing(fixture);
        routing.sigmoid = routers[i].sigmoid;
        routing.renormalize = routers[i].renormalize;
        check_one_router(fixture, routing, routers[i].bias ? bias : (Tensor){},
                         routers[i].balance ? 0.5F : 0);
    }
}

/* expert_indices is an input here, as when a run's routing is replayed. */
void check_sort_assignments(KernelFixture *fixture) {
    Routing routing = make_routing(fixture);
    int64_t k = routing.expert_indices.cols;
    int64_t unpadded_count = routing.sequence_indices.rows - fixture->shape.padding, first = 0;
    double *expert_indices =
        allocate_host_array(fixture, get_element_count(routing.expert_indices));
    for (int64_t assignment = 0; assignment < get_element_count(routing.expert_indices);
         assignment++) {
        first = assignment % k == 0 ? draw_integer(fixture, routing.scores.cols) : first;
        expert_indices[assignment] = assignment < unpadded_count * k
                                         ? (double)((first + assignment % k) % routing.scores.cols)
                                         : -1;
    }
    set_values(fixture, routing.expert_indices, expert_indices);
    set_random(fixture, routing.scores, 1);
    check_sort(fixture, routing);
    check_weights(fixture, routing);
}

void check_weights_sum_to_one_only_if_renormalized(KernelFixture *fixture) {
    const double logits[] = {log(0.4), log(0.3), log(0.2), log(0.1)};
    const double weights[2][2] = {{0.4, 0.3}, {4.0 / 7, 3.0 / 7}};
    for (int renormalize = 0; renormalize < 2; renormalize++) {
        Routing routing = make_routing(fixture);
        routing.renormalize = renormalize;
        set_values(fixture, routing.scores, logits);
        select_top_k_experts(fixture->device, routing, (Tensor){});
        expect_exactly(fixture, "expert_indices", routing.expert_indices, (double[]){0, 1});
        expect_close(fixture, "scores", routing.scores, (double[]){0.4, 0.3, 0.2, 0.1});
        check_sort(fixture, routing);
        expect_close(fixture, "weights", routing.weights, weights[renormalize]);
    }
}
