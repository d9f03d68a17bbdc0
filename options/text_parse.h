/* Parses and formats numbers, and computes the edit distance for spelling suggestions. */
#pragma once

#include <stdint.h>

/* Parses all of `text` as a finite number: 0.5, 3e-4, 10_000. Returns false if it is invalid. */
bool parse_number(const char *text, double *value);

/* The same for an integer, which may be in exponent notation: 1e4. */
bool parse_integer(const char *text, int64_t *value);

/* A short text that parses back to the same bits. Returned by value: format_number(x).text */
typedef struct {
    char text[32];
} FormattedNumber;
FormattedNumber format_number(double value);

/* Returns the edit distance from `typed` to `candidate` if it is at most MAX_SUGGESTION_DISTANCE,
 * that maximum plus 1 for a substring match, and otherwise NO_MATCH_DISTANCE. */
constexpr int MAX_SUGGESTION_DISTANCE = 2;
constexpr int NO_MATCH_DISTANCE = 100;
int compute_edit_distance(const char *typed, const char *candidate);
