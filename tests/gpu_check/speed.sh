# The timings, and their table. Sourced by scripts/gpu-check.
# shellcheck shell=bash disable=SC2154 # scripts/gpu-check and report.sh set the options

# Times gpu_step.yaml with these overrides.
time_step() {
    local speeds settings=(train.precision=bf16 "$@")
    run_training 1 bench/gpu_step.yaml run "data.train=$documents" "${settings[@]}" \
        "${small_step[@]}" || return
    quote_log '^(model|data| +attention:| +experts:) '
    require_hopper_kernels "${settings[@]}" || return
    $is_emulated && return
    quote_log '^step'
    mapfile -t speeds < <(read_metric run tokens_per_second 1 | tail -n +2 | sort -n)
    echo "${speeds[${#speeds[@]} / 2]} tokens/s, the median of the steps after the first" >&3
}

time_kernels() {
    run_with_timeout "$time_kernels" "${rehearse[@]}" >"$output_directory/longship.tsv"
}

time_pytorch() {
    local condition="torch.cuda.is_available()" status=0 cases=$check_directory/cases.json
    $is_emulated && condition=True
    run_with_timeout "$python" -c "import torch; assert $condition" || status=$?
    ((status != TIMEOUT_STATUS)) || return $status
    if ((status != 0)); then
        echo "$python has no PyTorch that can use a GPU" >&3
        return "$SKIP_STATUS"
    fi
    run_with_timeout "$time_kernels" "${rehearse[@]}" --list >"$cases" &&
        run_with_timeout "$python" "$root/bench/pytorch_gpu.py" "$cases" "${rehearse[@]}" \
            >"$output_directory/pytorch.tsv" || status=$?
    quote_log '^PyTorch '
    ((status == 0)) || return $status
    [[ -s $output_directory/pytorch.tsv ]]
}

# Appends $2 to the array named $1, unless it is there already.
append_unique() {
    local -n array=$1
    local element
    for element in "${array[@]}"; do [[ $element != "$2" ]] || return 0; done
    array+=("$2")
}

# Prints a table of the measurements in longship.tsv and pytorch.tsv of the directory $1, which have
# the format that bench/kernels.c describes. The ratio is longship's rate over PyTorch's best.
print_speed_table() {
    local -A rates=() best_rates=()
    local cases=() passes=() implementations=() source name pass implementation rate row ratio
    for source in longship pytorch; do
        [[ -f $1/$source.tsv ]] || continue
        while IFS=$'\t' read -r name pass implementation rate; do
            [[ -n $rate ]] || continue
            append_unique cases "$name"
            append_unique passes "$pass"
            append_unique implementations "$implementation"
            row=$name/$pass
            rates[$row/$implementation]=$rate best_rates[$row]=${best_rates[$row]-0}
            [[ $source == pytorch && $rate != ran ]] && ((rate > ${best_rates[$row]})) &&
                best_rates[$row]=$rate
        done <"$1/$source.tsv"
    done
    printf '%-28s%-16s' case pass
    printf '%10s' "${implementations[@]}" ratio
    echo
    for name in "${cases[@]}"; do
        for pass in "${passes[@]}"; do
            row=$name/$pass
            [[ -n ${best_rates[$row]-} ]] || continue
            printf '%-28s%-16s' "$name" "$pass"
            for implementation in "${implementations[@]}"; do
                printf '%10s' "${rates[$row/$implementation]:--}"
            done
            rate=${rates[$row/longship]-} ratio=-
            [[ -n $rate && ${best_rates[$row]} != 0 ]] &&
                printf -v ratio %.2f "$((rate * 10000 / ${best_rates[$row]}))e-4"
            printf '%10s\n' "$ratio"
        done
    done
}
