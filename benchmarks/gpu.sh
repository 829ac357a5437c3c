#!/usr/bin/env bash
# Usage: gpu.sh [--dry-run] [OUTPUT_DIRECTORY]
# Runs the GPU tests, then times training, scoring and feature extraction beside their baselines, within 11 minutes.
# Results are written as they arrive, by default to gpu-results. The tests need a checkout.
# SHARDS names a shard set to use instead of synthetic faces. --dry-run executes every row on the CPU, at toy size.
set -o pipefail
script_directory=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python}
training=(--models resnet50:64 --steps 10)
scoring=(--models 'vit_base_patch16_clip_quickgelu_224.openai:192:readouts=[centre-7,centre-8,mean-8,mean-10]' --steps 16)
test_filter=test
if [ "$1" = --dry-run ]; then
    shift
    export CUDA_VISIBLE_DEVICES='' TORCH_COMPILE_DISABLE=1
    training=(--models test_resnet:32 --steps 1 --labeled 4 --unlabeled 4)
    scoring=(--models 'test_vit:32:readouts=[centre-1,mean-2]' --steps 1 --labeled 4 --unlabeled 4)
    test_filter=uncapturable # `make test` has the dry runs of the other tests
else
    timeout -k 2 60 "$python" -c 'import torch; print(torch.cuda.get_device_name(), torch.__version__)' || exit 2
fi
mkdir -p "${1:-gpu-results}" && output=$(mktemp -d "$(realpath "${1:-gpu-results}")/$(date +%F)-XXXX") || exit 2
echo "Results: $output"

# Arguments: the name of the log, a timeout in seconds, and the arguments of run.py.
run_benchmark() {
    timeout -k 5 "$2" "$python" "$script_directory/run.py" ${SHARDS:+--shards "$SHARDS"} --json "$output/$1.json" \
        --row-timeout "$(($2 * 2 / 3))" "${@:3}" 2>&1 | tee "$output/$1.txt"
}

# Fills the compiler's cache while the tests run. These rows are not reported.
for row in ours compiled; do
    [ -n "$TORCH_COMPILE_DISABLE" ] || MLFLOW_TRACKING_URI="sqlite:///$output/warm-up.db" \
        run_benchmark "warm-up-$row" 240 "${training[@]}" --steps 1 --only "$row" >/dev/null &
done

status=0
if [ -d "$script_directory/../tests/gpu" ]; then
    "$python" "$script_directory/each_test.py" "$script_directory/../tests/gpu" --out "$output" \
        --each 150 --all 240 -k "$test_filter" || status=1
else
    echo "No tests here: they are in the checkout."
fi
wait

run_benchmark training 240 "${training[@]}" --profile \
    --only tuned ours ours-no-cache compiled ours-not-compiled ours-loader-alone ours-cpu-loader-alone || status=1
run_benchmark scoring 110 "${scoring[@]}" --only tuned-evaluation ours-evaluation tuned-features ours-features || status=1
exit $status
