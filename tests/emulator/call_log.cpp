#include "tests/emulator/call_log.h"

#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"

#include <cstdio>
#include <map>

namespace emulator {
namespace {

constexpr double FLOP_PER_MILLISECOND = 1e6;

double elapsed_flop;

} // namespace

void log_launch(const void *kernel) {
    static auto &names = *new std::map<const void *, std::string>;
    if (!get_settings().call_log)
        return;
    if (!names.contains(kernel))
        names[kernel] = get_function_name(kernel);
    log_call("launch", names[kernel]);
}

void log_call(const char *kind, const std::string &description) {
    if (!get_settings().call_log)
        return;
    static FILE *file = fopen(get_settings().call_log, "a");
    if (!file || fprintf(file, "%s %s\n", kind, description.c_str()) < 0 || fflush(file) != 0)
        report_fatal_error("cannot write to %s", get_settings().call_log);
}

void advance_simulated_clock(double flop) { elapsed_flop += flop; }

double get_simulated_milliseconds() { return elapsed_flop / FLOP_PER_MILLISECOND; }

} // namespace emulator
