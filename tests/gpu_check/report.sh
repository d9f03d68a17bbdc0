# Runs checks within their timeouts, and writes the report. Sourced by scripts/gpu-check.
# shellcheck shell=bash disable=SC2154 # scripts/gpu-check sets the options

passed_count=0 failed_count=0 skipped_count=0 deadline=0
SKIP_STATUS=77 TIMEOUT_STATUS=124

report() { printf '%s\n' "$@" | tee -a "$output_directory/report.txt"; }

# Opens the part titled $1, whose checks have $2 seconds, and what earlier parts left.
begin_part() {
    report "" "$1 (at $SECONDS s)"
    ((deadline += $2 * timeout_scale))
}

# Runs a program until $deadline at most.
run_with_timeout() {
    ((SECONDS < deadline)) || return $TIMEOUT_STATUS
    timeout --foreground --kill-after=2 $((deadline - SECONDS)) "$@" </dev/null
}

# Copies to the report the lines of the check's log that match the pattern $1.
quote_log() {
    local line
    while IFS= read -r line; do
        [[ ! $line =~ $1 ]] || echo "$line"
    done <"$check_directory/log" >&3
}

is_in_log() { [[ $(<"$check_directory/log") == *"$1"* ]]; }

# After a fallback the portable kernels would pass the check instead of the Hopper kernels.
run_without_fallback() {
    local status=0 warning="failed their start-up check"
    "$@" || status=$?
    ((status == 0)) && is_in_log "$warning" && quote_log "$warning" && return 1
    return $status
}

# Runs the check named $1, which is the remaining arguments, with $check_directory for its files.
# Its output goes to its log, and what it writes to descriptor 3 goes to the report.
run_check() {
    local name=$1 status=0 line
    printf -v check_directory %s/%02d "$output_directory" \
        $((passed_count + failed_count + skipped_count + 1))
    mkdir "$check_directory"
    run_without_fallback "${@:2}" >"$check_directory/log" 2>&1 3>"$check_directory/notes" ||
        status=$?
    case $status in
    0) report "ok      $name" && ((++passed_count)) ;;
    "$SKIP_STATUS") report "skipped $name" && ((++skipped_count)) ;;
    *)
        ((++failed_count))
        ((status != TIMEOUT_STATUS)) || status+=", timed out"
        report "FAILED  $name: exit $status; see $check_directory/log"
        tail -n 12 "$check_directory/log" >>"$check_directory/notes"
        ;;
    esac
    while IFS= read -r line; do report "        $line"; done <"$check_directory/notes"
}
