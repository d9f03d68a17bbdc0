/* Runs a target as a property test: every seed is accepted, and no seeded mutation causes a
 * failure. With a mutation index as its argument, runs only that mutation and writes its input to
 * standard output. */
#include "tests/fuzz/harness.h"

#include "base/random.h"

#include <stdio.h>

constexpr int DEFAULT_MUTATION_COUNT = 2000;
constexpr int MAX_EDITS = 3;
constexpr int MAX_SPAN_BYTES = 24;

typedef struct {
    uint64_t key, counter;
} RandomStream;

static int64_t draw_integer(RandomStream *stream, int64_t bound) {
    return (int64_t)(random_bits(stream->key, stream->counter++) % (uint64_t)bound);
}

/* Returns `input` with the range `replaced` changed to `replacement`. Takes ownership of
 * `input`. */
static Input splice_input(Input input, Range replaced, Input replacement) {
    Input result = {};
    input_append(&result, input.data, replaced.first);
    input_append(&result, replacement.data, replacement.bytes);
    input_append(&result, input.data + replaced.first + replaced.count,
                 input.bytes - replaced.first - replaced.count);
    free((char *)input.data);
    return result;
}

static Range draw_span(RandomStream *stream, Input input) {
    int64_t first = draw_integer(stream, input.bytes + 1);
    return (Range){first, min64(1 + draw_integer(stream, MAX_SPAN_BYTES), input.bytes - first)};
}

/* Returns the value after a colon in `span`. Replacing it often keeps the syntax valid. */
static Range find_value(Input input, Range span) {
    const char *colon = memchr(input.data + span.first, ':', (size_t)span.count);
    int64_t first = colon ? min64(colon + 2 - input.data, input.bytes) : span.first, end = first;
    while (end < input.bytes && !strchr(",}]\n", input.data[end]))
        end++;
    return (Range){first, min64(end - first, MAX_SPAN_BYTES)};
}

static Input draw_dictionary_token(RandomStream *stream) {
    int64_t count = 0;
    while (TARGET.dictionary && TARGET.dictionary[count])
        count++;
    return make_text_input(count ? TARGET.dictionary[draw_integer(stream, count)] : "\xff");
}

static Input apply_random_edit(Input input, RandomStream *stream) {
    static const int64_t boundary_values[] = {0,         1,         -1,        255,      65536,
                                              INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
    Range span = draw_span(stream, input), other = draw_span(stream, input);
    Range insertion_point = {span.first, 0}, first_byte = {span.first, min64(1, span.count)};
    char byte = (char)draw_integer(stream, 256), digit = (char)('0' + draw_integer(stream, 10));
    switch (draw_integer(stream, 8)) {
    case 0:
        return splice_input(input, first_byte, (Input){&byte, 1});
    case 1:
        return splice_input(input, first_byte, (Input){&digit, 1});
    case 2:
        return splice_input(input, span, (Input){});
    case 3:
        return splice_input(input, insertion_point, (Input){input.data + other.first, other.count});
    case 4:
        return splice_input(input, insertion_point, draw_dictionary_token(stream));
    case 5:
        return splice_input(input, find_value(input, span), draw_dictionary_token(stream));
    case 6:
        return splice_input(input, (Range){span.first, input.bytes - span.first}, (Input){});
    default:
        span.count = min64(span.count, 1 << draw_integer(stream, 4));
        return splice_input(
            input, span,
            (Input){(const char *)&boundary_values[draw_integer(stream, COUNT_OF(boundary_values))],
                    span.count});
    }
}

static Input make_mutation(const Input *seeds, int seed_count, int index) {
    RandomStream stream = {.key = random_bits(0, (uint64_t)index)};
    Input input = {}, seed = seeds[index % seed_count];
    input_append(&input, seed.data, seed.bytes);
    for (int64_t edit_count = 1 + draw_integer(&stream, 1 + draw_integer(&stream, MAX_EDITS));
         edit_count > 0; edit_count--)
        input = apply_random_edit(input, &stream);
    return input;
}

int main(int argument_count, char **arguments) {
    int seed_count = 0, accepted_count = 0;
    const Input *seeds = harness_start(&seed_count);
    error_set_operation("the seeds");
    for (int i = 0; i < seed_count; i++)
        if (!harness_run(seeds[i]))
            raise_runtime_error("seed %d was rejected", i);

    error_set_operation("the mutation with that index");
    int first = argument_count > 1 ? (int)strtol(arguments[1], nullptr, 10) : 0;
    int mutation_count = argument_count > 1      ? 1
                         : TARGET.mutation_count ? TARGET.mutation_count
                                                 : DEFAULT_MUTATION_COUNT;
    for (int index = first; index < first + mutation_count; index++) {
        Input input = make_mutation(seeds, seed_count, index);
        if (argument_count > 1)
            REQUIRE(fwrite(input.data, 1, (size_t)input.bytes, stdout) == (size_t)input.bytes &&
                    fflush(stdout) == 0);
        error_set_step(index);
        accepted_count += harness_run(input);
        free((char *)input.data);
    }
    fprintf(stderr, "%d of %d mutations were accepted, and the others rejected\n", accepted_count,
            mutation_count);
    /* The test is vacuous if all mutations are accepted, or all are rejected. */
    return argument_count == 1 && (accepted_count == 0 || accepted_count == mutation_count);
}
