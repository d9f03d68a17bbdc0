/* Monotonic time. */
#pragma once

double get_monotonic_seconds(void);
void sleep_seconds(double seconds);
