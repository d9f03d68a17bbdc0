#include "tests/emulator/banks.h"

#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <tuple>
#include <vector>

namespace emulator {

const bool is_bank_counting_enabled = get_settings().bank_report != nullptr;

namespace {

constexpr uint32_t BANK_COUNT = 32;
constexpr uint32_t BANK_BYTES = 4;

/* Instruction, file, line and bytes. */
using AccessKey = std::tuple<const char *, const char *, int, uint32_t>;
using LaneAddresses = std::array<std::vector<uint32_t>, LANE_COUNT>;

struct ConflictCounts {
    int64_t phases, conflicts;
};

std::map<AccessKey, LaneAddresses> recorded_accesses;

struct Report {
    std::map<std::pair<const void *, AccessKey>, ConflictCounts> counts;

    ~Report() {
        if (!is_bank_counting_enabled)
            return;
        std::ofstream file(get_settings().bank_report, std::ios::app);
        for (const auto &[key, count] : counts) {
            const auto &[instruction, path, line, bytes] = key.second;
            file << get_function_name(key.first) << '\t' << instruction << '\t' << path << ':'
                 << line << '\t' << count.phases << '\t' << count.conflicts << '\n';
        }
        if (!file.flush())
            report_fatal_error("cannot write %s", get_settings().bank_report);
    }
} report;

/* A phase serves the lanes that request 128 bytes in total: a warp, a half or a quarter. It is
 * replayed for each additional word in one bank; requests for the same word are broadcast. */
void count_phase(ConflictCounts &count, const std::vector<uint32_t> *lanes, size_t lane_count,
                 size_t access_index) {
    std::vector<uint32_t> words;
    for (size_t lane = 0; lane < lane_count; lane++)
        if (access_index < lanes[lane].size() &&
            !std::count(words.begin(), words.end(), lanes[lane][access_index] / BANK_BYTES))
            words.push_back(lanes[lane][access_index] / BANK_BYTES);
    if (words.empty())
        return;
    /* Accesses are aligned to their size, so their first words collide if any do. */
    int bank_word_counts[BANK_COUNT] = {}, max_word_count = 0;
    for (uint32_t word : words)
        max_word_count = std::max(max_word_count, ++bank_word_counts[word % BANK_COUNT]);
    count.phases++;
    count.conflicts += max_word_count - 1;
}

} // namespace

void banks_record(const char *instruction, SourceLocation location, uint32_t address,
                  uint32_t bytes) {
    recorded_accesses[{instruction, location.file, location.line, bytes}]
                     [thread_in_block % LANE_COUNT]
                         .push_back(address);
}

void banks_count_warp(const void *kernel) {
    for (const auto &[source, lanes] : recorded_accesses) {
        ConflictCounts &count = report.counts[{kernel, source}];
        size_t lanes_per_phase =
            BANK_COUNT * BANK_BYTES / std::max(BANK_BYTES, std::get<3>(source));
        size_t access_count = 0;
        for (const std::vector<uint32_t> &addresses : lanes)
            access_count = std::max(access_count, addresses.size());
        for (size_t access_index = 0; access_index < access_count; access_index++)
            for (size_t first_lane = 0; first_lane < LANE_COUNT; first_lane += lanes_per_phase)
                count_phase(count, &lanes[first_lane], lanes_per_phase, access_index);
    }
    recorded_accesses.clear();
}

} // namespace emulator
