# The checks of results. Sourced by scripts/gpu-check.
# shellcheck shell=bash disable=SC2154 # scripts/gpu-check and report.sh set the options

# Where the loader lacks cuBLASLt, NCCL or cuDNN, a toolkit's directory or PyTorch's may have them.
find_libraries() {
    local path directories=() python_paths=()
    mapfile -t python_paths < <(run_with_timeout "$python" -c \
        'import sys; print(*sys.path, sep="\n")')
    for path in "${python_paths[@]}" {/usr,/usr/local,/opt/*}/lib/python3*/*-packages; do
        directories+=("$path"/nvidia/*/lib)
    done
    directories+=({"${CUDA_HOME:-/usr/local/cuda}",/usr/local/cuda-*}/lib{64,})
    local IFS=:
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${directories[*]}"
}

print_versions() {
    uname -srm >&3
    if ! $is_emulated && command -v nvidia-smi; then
        run_with_timeout nvidia-smi --format=csv \
            --query-gpu=index,name,driver_version,memory.total,power.limit >&3
    fi
    local all_found='cuBLASLt [0-9].*cuDNN ([0-9]|not built)'
    [[ $(run_with_timeout "$longship" --version) =~ $all_found ]] || find_libraries
    run_with_timeout "$longship" --version >&3
}

# A command that starts each rank's program. A check may set it as a local variable.
rank_wrapper=()

# On $1 ranks, trains the config $2 into $check_directory/$3, with the overrides that follow.
run_training() {
    local launcher=(mpirun --oversubscribe --bind-to none -np "$1" "${rank_wrapper[@]}")
    (($1 > 1)) || launcher=()
    run_with_timeout "${launcher[@]}" "$longship" train "$root/$2" "run.dir=$check_directory/$3" \
        run.timeout=$((30 * timeout_scale)) "${@:4}"
}

train_tiny() {
    run_training "$1" tests/gpu_check/tiny.yaml "$2" "data.train=$output_directory/numbers" "${@:3}"
}

# Prints the metric $2 for each step of the run $1, times $3 (a power of 10), as an integer.
read_metric() {
    local line value zeros=${3#1}
    while read -r line; do
        [[ $line =~ \"$2\":\ *([0-9][0-9.e+-]*) ]] || continue
        printf -v value "%.${#zeros}f" "${BASH_REMATCH[1]}"
        echo $((10#${value/./}))
    done <"$check_directory/$1/metrics.jsonl"
}

compare_with_reference() {
    run_with_timeout "$build/compare_runs" "$check_directory"/{run,reference} "$@" >&3
}

# The arguments are a GPU run's overrides. On a Hopper card, if they select the Hopper kernels, the
# run must have named those in its start-up lines. All configs here have a head size of 64 or 128.
require_hopper_kernels() {
    local kernel kernels=(attention)
    is_in_log "compute capability 9.0" || return 0
    [[ $* == *precision=bf16* && $* != *hopper_kernels=false* ]] || return 0
    [[ $* != *moe.experts=* ]] || kernels+=(experts)
    for kernel in "${kernels[@]}"; do
        is_in_log "$kernel: Hopper kernels" && continue
        echo "the start-up line \"$kernel: Hopper kernels\" is missing" >&3
        return 1
    done
}

check_one_step() {
    train_tiny 1 run run.device=cuda train.steps=1 "$@" &&
        quote_log '^device|^ +(attention|experts): ' && require_hopper_kernels "$@"
}

check_kernel_cases() {
    local status=0
    run_with_timeout "$test_kernels" --device cuda "${skipped_cases[@]}" "$@" || status=$?
    quote_log '^\[ *(PASSED|FAILED|SKIPPED) *\] [0-9]'
    return $status
}

check_cudnn() { run_with_timeout "$compare_attention" "$@" >&3; }

# On $1 ranks, with the overrides that follow, against one rank on the CPU.
check_mesh() {
    local setting experiment=() bound=1e-5
    for setting in "${@:2}"; do
        [[ $setting =~ ^(parallel|memory|run)\. ]] || experiment+=("$setting")
        # bf16 is compared on equal weights: after an update, a few would round the other way.
        [[ $setting != *=bf16 ]] || bound=2e-2 experiment+=(train.steps=1)
    done
    train_tiny "$1" run run.device=cuda "${@:2}" "${experiment[@]}" && quote_log '^mesh' &&
        require_hopper_kernels "$@" && train_tiny 1 reference run.device=cpu "${experiment[@]}" &&
        compare_with_reference gradients $bound
}

run_mesh_check() { run_check "${*:2}" check_mesh "$@"; }

# NCCL rejects two ranks on a GPU, unless their NCCL_HOSTID differs. They then use loopback sockets.
# Its timeout is $1 seconds, even if earlier parts left more time.
check_nccl_on_one_gpu() {
    local visible=${CUDA_VISIBLE_DEVICES:-0} local_deadline=$((SECONDS + $1 * timeout_scale))
    local deadline=$((local_deadline < deadline ? local_deadline : deadline))
    local -x CUDA_VISIBLE_DEVICES=${visible%%,*} NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo \
        NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_IB_DISABLE=1 NCCL_NET_PLUGIN=none \
        NCCL_MNNVL_ENABLE=0 NCCL_RAS_ENABLE=0
    # shellcheck disable=SC2016 # each rank's shell expands it
    local rank_wrapper=(bash -c 'NCCL_HOSTID=rank-$OMPI_COMM_WORLD_RANK exec "$@"' bash)
    check_mesh 2 parallel.cp=2 parallel.transport=nccl run.timeout=$((($1 - 5) * timeout_scale))
}

# On $1 ranks, two steps on the device $2 and two more on $3, against four on $2, to the bound $4.
check_resume() {
    local settings=(train.steps=4 "${@:5}")
    train_tiny "$1" reference "${settings[@]}" "run.device=$2" &&
        train_tiny "$1" run "${settings[@]}" "run.device=$2" run.stop_at=2 &&
        train_tiny "$1" run "${settings[@]}" "run.device=$3" &&
        is_in_log "resuming after step 2" && require_hopper_kernels "$@" &&
        compare_with_reference checkpoints/step-00000004 "$4"
}

# Two ranks that share a GPU may not get through it, so it may save and stop early.
check_quick_start() {
    local status=0 losses
    run_training 2 configs/quickstart.yaml run run.device=cuda "data.train=$documents" \
        run.max_minutes="$((25 * timeout_scale))e-2" "${small_quick_start[@]}" || status=$?
    ((status == 0 || status == 75)) || return $status
    mapfile -t losses < <(read_metric run loss 1000)
    echo "loss after ${#losses[@]} steps must be under $max_final_loss" >&3
    $is_emulated || quote_log '^step'
    ((${#losses[@]} > 0 && losses[-1] < max_final_loss * 1000)) &&
        run_with_timeout "$longship" sample "$check_directory/run" \
            --prompt "The function returns " --tokens 20
}

format_thousandths() { printf '%d.%03d' $(($1 / 1000)) $(($1 % 1000)); }

# Reports the label $1, and the GPU's loss $2 beside the CPU's loss $3, both in thousandths.
print_losses() {
    echo "$1: loss $(format_thousandths "$2") on the GPU, $(format_thousandths "$3") on the CPU" >&3
}

# The final losses, which are means over the last quarter of the steps, must differ by at most $1,
# and the GPU's must be at least $2 below its first. Both bounds are in thousandths.
compare_losses() {
    local gpu cpu step gpu_final=0 cpu_final=0 max_difference=$1 min_decrease=$2
    mapfile -t gpu < <(read_metric run loss 1000)
    mapfile -t cpu < <(read_metric reference loss 1000)
    local step_count=${#cpu[@]} tail_count=$((${#cpu[@]} / 4))
    if ((tail_count == 0 || ${#gpu[@]} != step_count)); then
        echo "the GPU has ${#gpu[@]} finite losses, and the CPU $step_count" >&3
        return 1
    fi
    for step in 1 $((step_count / 4)) $((step_count / 2)) $step_count; do
        print_losses "step $step" "${gpu[step - 1]}" "${cpu[step - 1]}"
    done
    for ((step = step_count - tail_count; step < step_count; step++)); do
        ((gpu_final += gpu[step], cpu_final += cpu[step]))
    done
    ((gpu_final /= tail_count, cpu_final /= tail_count))
    print_losses "mean of the last $tail_count steps" $gpu_final $cpu_final
    echo "they must differ by at most $(format_thousandths "$max_difference"), and have fallen" \
        "by $(format_thousandths "$min_decrease")" >&3
    local difference=$((gpu_final - cpu_final))
    ((${difference#-} <= max_difference && gpu_final <= gpu[0] - min_decrease))
}

# training.yaml on the GPU, beside one fp32 rank on the CPU. $1 bounds the difference of their final
# losses, in thousandths, and overrides follow.
check_training() {
    local status=0 settings=("data.train=$documents" "${@:2}" "${small_training[@]}")
    run_training 1 tests/gpu_check/training.yaml reference "${settings[@]}" run.device=cpu \
        train.precision=fp32 parallel.cp=1 "run.threads=$reference_thread_count" \
        >"$check_directory/reference.log" 2>&1 &
    local reference_pid=$!
    run_training 2 tests/gpu_check/training.yaml run "${settings[@]}" run.device=cuda || status=$?
    wait $reference_pid || { status=$? && tail "$check_directory/reference.log"; }
    ((status == 0)) || return $status
    quote_log '^mesh|^ +(attention|experts): '
    compare_losses "$1" "$min_loss_decrease" && require_hopper_kernels "$@"
}
