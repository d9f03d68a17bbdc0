#include "base/heap.h"
#include "parallel/pipeline.h"
#include "tests/unit/testing.h"

#include <math.h>

constexpr int MAX_RANKS = 16;
constexpr int MAX_BUFFERS = 256;
constexpr int EMPTY = -1;

/* A simulated rank that runs its schedule. Buffers hold labels, to detect wrong or overwritten
 * data. */
typedef struct {
    PipelineSchedule schedule;
    int next;
    double clock;
    bool is_complete[MAX_TICK_MESSAGE_COUNT]; /* per message of the pending exchange */
    double post_time;
    int input[MAX_BUFFERS], output[MAX_BUFFERS], saved[MAX_BUFFERS], gradient[MAX_BUFFERS];
    int in_flight, max_in_flight;
} Rank;

typedef struct {
    PipelineShape shape;
    Rank ranks[MAX_RANKS];
    int *forward_counts, *backward_counts, *loss_counts; /* execution counts */
} Replay;

static int make_label(const Replay *replay, int stage, int micro_batch) {
    return micro_batch * (replay->shape.rank_count * replay->shape.virtual_stages + 1) + stage;
}

static void run_action(Replay *replay, int index, PipelineAction action) {
    Rank *rank = &replay->ranks[index];
    int stage = action.virtual_stage * replay->shape.rank_count + index;
    int in = make_label(replay, stage, action.micro_batch), out = in + 1;
    assert_in_range(action.slot, 0, rank->schedule.slot_count - 1);
    if (action.kind == ACTION_FORWARD) {
        if (stage > 0)
            assert_int_equal(rank->input[action.slot], in);
        rank->input[action.slot] = rank->saved[action.slot] = in;
        rank->output[action.slot] = out;
        replay->forward_counts[in]++;
        rank->max_in_flight = (int)max64(rank->max_in_flight, ++rank->in_flight);
        rank->clock += 1;
    } else if (action.kind == ACTION_LOSS) {
        assert_int_equal(stage, replay->shape.rank_count * replay->shape.virtual_stages - 1);
        assert_int_equal(rank->output[action.slot], out);
        rank->gradient[action.gradient] = out;
        replay->loss_counts[action.micro_batch]++;
    } else {
        assert_in_range(action.gradient, 0, rank->schedule.gradient_buffer_count - 1);
        assert_int_equal(rank->input[action.slot], in);
        assert_int_equal(rank->saved[action.slot], in);
        assert_int_equal(rank->gradient[action.gradient], out);
        rank->gradient[action.gradient] = in;
        rank->saved[action.slot] = EMPTY;
        replay->backward_counts[in]++;
        rank->in_flight--;
        rank->clock += 2;
    }
}

static const PipelineAction *get_pending_exchange(const Rank *rank) {
    const PipelineAction *action = &rank->schedule.actions[rank->next];
    return rank->next < rank->schedule.count && action->kind == ACTION_EXCHANGE ? action : nullptr;
}

/* Completes one send if the peer has posted the matching receive. */
static bool deliver_message(Replay *replay, int sender_rank, int message_index) {
    Rank *sender = &replay->ranks[sender_rank];
    PipelineMessage send = get_pending_exchange(sender)->messages[message_index];
    Rank *receiver = &replay->ranks[send.peer];
    const PipelineAction *peer_exchange = get_pending_exchange(receiver);
    for (int i = 0; peer_exchange && i < peer_exchange->message_count; i++) {
        PipelineMessage receive = peer_exchange->messages[i];
        if (receive.send || receive.peer != sender_rank || receiver->is_complete[i])
            continue;
        assert_int_equal(receive.is_gradient, send.is_gradient);
        assert_int_equal(peer_exchange->tick, get_pending_exchange(sender)->tick);
        if (send.is_gradient)
            receiver->gradient[receive.buffer] = sender->gradient[send.buffer];
        else
            receiver->input[receive.buffer] = sender->output[send.buffer];
        double match_time = fmax(sender->post_time, receiver->post_time);
        sender->clock = fmax(sender->clock, match_time);
        receiver->clock = fmax(receiver->clock, match_time);
        return sender->is_complete[message_index] = receiver->is_complete[i] = true;
    }
    return false;
}

/* Every exchange blocks until all of its messages complete. */
static bool advance_rank(Replay *replay, int index) {
    Rank *rank = &replay->ranks[index];
    if (rank->next == rank->schedule.count)
        return false;
    PipelineAction action = rank->schedule.actions[rank->next];
    bool has_progress = false, is_done = true;
    for (int i = 0; i < action.message_count; i++) {
        if (action.messages[i].send && !rank->is_complete[i])
            has_progress |= deliver_message(replay, index, i);
        is_done &= rank->is_complete[i];
    }
    if (!is_done)
        return has_progress;
    if (action.kind != ACTION_EXCHANGE)
        run_action(replay, index, action);
    rank->is_complete[0] = rank->is_complete[1] = rank->is_complete[2] = false;
    rank->post_time = rank->clock;
    rank->next++;
    return true;
}

static void check_counts(const Replay *replay) {
    PipelineShape shape = replay->shape;
    for (int micro_batch = 0; micro_batch < shape.micro_batch_count; micro_batch++) {
        assert_int_equal(replay->loss_counts[micro_batch], 1);
        for (int stage = 0; stage < shape.rank_count * shape.virtual_stages; stage++) {
            assert_int_equal(replay->forward_counts[make_label(replay, stage, micro_batch)], 1);
            assert_int_equal(replay->backward_counts[make_label(replay, stage, micro_batch)],
                             shape.is_training);
        }
    }
}

static void check_time_and_memory(const Replay *replay) {
    int pp = replay->shape.rank_count, v = replay->shape.virtual_stages,
        m = replay->shape.micro_batch_count;
    double end = 0;
    for (int i = 0; i < pp; i++) {
        const Rank *rank = &replay->ranks[i];
        end = fmax(end, rank->clock);
        int allowed = v == 1 ? pp - i : (v - 1) * pp + 2 * (pp - 1 - i) + 1;
        assert_in_range(rank->max_in_flight, 1, allowed);
        assert_int_equal(rank->schedule.slot_count, rank->max_in_flight);
    }
    /* With a backward pass twice as long as a forward one. */
    double bubble = 1 - 3.0 * v * m / end;
    if (v == 1 || m % pp == 0)
        assert_true(fabs(bubble - (pp - 1.0) / (v * m + pp - 1)) < 1e-12);
}

static void replay_shape(PipelineShape shape) {
    Replay *replay = NEW(Replay, 1);
    replay->shape = shape;
    int label_count = make_label(replay, 0, shape.micro_batch_count);
    replay->forward_counts = NEW(int, label_count);
    replay->backward_counts = NEW(int, label_count);
    replay->loss_counts = NEW(int, shape.micro_batch_count);
    for (int i = 0; i < shape.rank_count; i++)
        replay->ranks[i].schedule = make_pipeline_schedule(shape, i);

    for (bool has_progress = true; has_progress;) {
        has_progress = false;
        for (int i = 0; i < shape.rank_count; i++)
            has_progress |= advance_rank(replay, i);
    }
    for (int i = 0; i < shape.rank_count; i++)
        assert_int_equal(replay->ranks[i].next, replay->ranks[i].schedule.count);
    check_counts(replay);
    if (shape.is_training)
        check_time_and_memory(replay);

    for (int i = 0; i < shape.rank_count; i++)
        pipeline_schedule_free(&replay->ranks[i].schedule);
    free(replay->forward_counts);
    free(replay->backward_counts);
    free(replay->loss_counts);
    free(replay);
}

static void replay_every_shape(bool is_training) {
    for (int rank_count = 1; rank_count <= MAX_RANKS; rank_count++)
        for (int virtual_stages = 1; virtual_stages <= (rank_count > 1 ? 4 : 1); virtual_stages++)
            for (int micro_batch_count = 1; micro_batch_count <= 64; micro_batch_count++)
                replay_shape(
                    (PipelineShape){rank_count, virtual_stages, micro_batch_count, is_training});
}

TEST(training_schedules_complete_with_the_ideal_bubble) { replay_every_shape(true); }

TEST(evaluation_schedules_complete_in_order) { replay_every_shape(false); }

TEST(split_layers_assigns_each_layer_once_and_balances_cost) {
    for (int rank_count = 1; rank_count <= 8; rank_count++)
        for (int virtual_stages = 1; virtual_stages <= 3; virtual_stages++)
            for (int layer_count = 1; layer_count <= 40; layer_count++) {
                const double head_cost = 1.6;
                Range *split = split_layers(layer_count, rank_count, virtual_stages, head_cost);
                int stage_count = rank_count * virtual_stages;
                double min_cost = INFINITY, max_cost = 0;
                int64_t next = 0;
                for (int stage = 0; stage < stage_count; next += split[stage++].count) {
                    assert_int_equal(split[stage].first, next);
                    double cost =
                        (double)split[stage].count + (stage == stage_count - 1 ? head_cost : 0);
                    min_cost = fmin(min_cost, cost);
                    max_cost = split[stage].count > 0 ? fmax(max_cost, cost) : max_cost;
                }
                assert_int_equal(next, layer_count);
                assert_true(max_cost - min_cost <= 1 + 1e-9);
                free(split);
            }
}

/* step_has_finite_gradients runs one micro-batch in the buffers of a whole step. */
TEST(single_micro_batch_fits_buffers_of_any_step) {
    for (int rank_count = 1; rank_count <= 8; rank_count++)
        for (int stage_count = 1; stage_count <= (rank_count > 1 ? 4 : 1); stage_count++)
            for (int rank = 0; rank < rank_count; rank++) {
                PipelineShape shape = {rank_count, stage_count, 1, true};
                PipelineSchedule single = make_pipeline_schedule(shape, rank);
                while (++shape.micro_batch_count <= 2 * rank_count + 1) {
                    PipelineSchedule step = make_pipeline_schedule(shape, rank);
                    assert_true(single.slot_count <= step.slot_count &&
                                single.gradient_buffer_count <= step.gradient_buffer_count);
                    pipeline_schedule_free(&step);
                }
                pipeline_schedule_free(&single);
            }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(single_micro_batch_fits_buffers_of_any_step),
        cmocka_unit_test(training_schedules_complete_with_the_ideal_bubble),
        cmocka_unit_test(evaluation_schedules_complete_in_order),
        cmocka_unit_test(split_layers_assigns_each_layer_once_and_balances_cost)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
