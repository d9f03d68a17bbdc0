#include "options/text_parse.h"

#include "base/heap.h"
#include "base/integers.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

constexpr int MAX_WORD_LENGTH = 63;

/* Returns a copy of `text` without the underscores between digits. The caller frees it. */
static char *remove_digit_separators(const char *text) {
    char *stripped = NEW(char, (int64_t)strlen(text) + 1), *end = stripped;
    for (const char *cursor = text; *cursor; cursor++)
        if (*cursor != '_' || cursor == text || !isdigit((unsigned char)cursor[-1]) ||
            !isdigit((unsigned char)cursor[1]))
            *end++ = *cursor;
    return stripped;
}

bool parse_number(const char *text, double *value) {
    char *stripped = remove_digit_separators(text), *end = nullptr;
    errno = 0;
    *value = strtod(stripped, &end) + 0.0; /* no negative zero */
    bool is_valid = end != stripped && !*end && errno == 0 && isfinite(*value);
    free(stripped);
    return is_valid;
}

bool parse_integer(const char *text, int64_t *value) {
    char *stripped = remove_digit_separators(text), *end = nullptr;
    errno = 0;
    *value = strtoll(stripped, &end, 10);
    bool is_valid = end != stripped && !*end && errno == 0;
    free(stripped);
    if (is_valid)
        return true;
    double number = 0;
    if (!parse_number(text, &number) || number != floor(number) || fabs(number) >= 0x1p53)
        return false;
    *value = (int64_t)number;
    return true;
}

FormattedNumber format_number(double value) {
    FormattedNumber number;
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(number.text, sizeof number.text, "%.*g", digits, value);
        if (strtod(number.text, nullptr) == value)
            break;
    }
    return number;
}

static bool is_same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* The optimal string alignment distance: insertions, deletions, substitutions and
 * transpositions. */
static int compute_alignment_distance(const char *a, int a_length, const char *b, int b_length) {
    int64_t cost[MAX_WORD_LENGTH + 1][MAX_WORD_LENGTH + 1] = {{0}};
    for (int i = 0; i <= a_length; i++) {
        for (int j = 0; j <= b_length; j++) {
            cost[i][j] = max64(i, j);
            if (i > 0 && j > 0)
                cost[i][j] = min64(min64(cost[i - 1][j], cost[i][j - 1]) + 1,
                                   cost[i - 1][j - 1] + !is_same_letter(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && is_same_letter(a[i - 1], b[j - 2]) &&
                is_same_letter(a[i - 2], b[j - 1]))
                cost[i][j] = min64(cost[i][j], cost[i - 2][j - 2] + 1);
        }
    }
    return (int)cost[a_length][b_length];
}

int compute_edit_distance(const char *typed, const char *candidate) {
    size_t typed_length = strlen(typed), candidate_length = strlen(candidate);
    if (typed_length > MAX_WORD_LENGTH || candidate_length > MAX_WORD_LENGTH)
        return NO_MATCH_DISTANCE;
    int distance =
        compute_alignment_distance(typed, (int)typed_length, candidate, (int)candidate_length);
    if (distance <= (candidate_length < 6 ? 1 : MAX_SUGGESTION_DISTANCE))
        return distance;
    /* Matches other tools' names for the same key: warmup_steps, n_layers, optim. */
    bool is_substring = (candidate_length > 2 && strstr(typed, candidate)) ||
                        (typed_length > 2 && strncmp(candidate, typed, typed_length) == 0);
    return is_substring ? MAX_SUGGESTION_DISTANCE + 1 : NO_MATCH_DISTANCE;
}
