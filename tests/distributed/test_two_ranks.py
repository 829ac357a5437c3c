import pytest
import torch

from supcon_mpl.engine.loss_scaling import INITIAL_SCALE
from support.runs import assert_same_weights
from support.steps import STEPS, StepHarness, run_cases_on_two_ranks

FP16 = {"runtime.precision": "fp16", "runtime.gradient_dtype": "fp16", "optimizer.clip": 0.5, "corrupted step": 1}
CASES = {
    "overlapped": {},
    "sequential": {"runtime.overlap": False},
    "zero 1": {"runtime.zero": 1},
    "zero 2": {"runtime.zero": 2, "optimizer.clip": 0.5},
    "few accepted": {"method.threshold": 0.97},
    "sampled": {"method.pseudo_labels": "sampled"},
    "supervised": {"method.name": "supervised", "batch.accumulation": 2, "runtime.zero": 2},
    "synchronized BatchNorm": {"model.sync_batchnorm": True},
    "supcon": {"method.name": "supcon"},
    "fixmatch": {"method.name": "fixmatch", "batch.accumulation": 2},
    "freematch": {"method.name": "freematch", "method.threshold_decay": 0.7, "method.fairness_weight": 0.5},
    "mpl": {"method.name": "mpl", "method.uda_ramp": 3, "batch.accumulation": 2},
    "aligned, skipping the rejected": {"method.fake_share": 0.5, "method.skip_rejected": True},
    "bf16": {"runtime.precision": "bf16"},
    "bf16 zero 1": {"runtime.precision": "bf16", "runtime.zero": 1},
    "bf16 zero 2": {"runtime.precision": "bf16", "runtime.zero": 2},
    **{f"fp16 zero {zero}": FP16 | {"runtime.zero": zero} for zero in (0, 1, 2)},
    "graphs": {"graphs": True},
    "graphs, zero 2": {"graphs": True, "runtime.zero": 2},
    "graphs, supcon": {"graphs": True, "method.name": "supcon"},
    "graphs, supervised": {"graphs": True, "method.name": "supervised", "batch.accumulation": 2},
    "bf16 all-reduce": {"runtime.gradient_dtype": "bf16"},
}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_cases_on_two_ranks(CASES, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", [case for case in CASES if "16" not in case])
def test_two_ranks_equal_one_at_the_same_global_batch(two_ranks, case):
    settings = {key: value for key, value in CASES[case].items() if key != "graphs"}
    settings |= {"runtime.zero": 0, "batch.accumulation": 1}
    single_rank = StepHarness(settings, batchnorm="BatchNorm" in case).run_steps()
    assert_same_weights(two_ranks[case]["weights"], single_rank.get_weights(), 1e-5)
    for expected_metrics, two_rank_metrics in zip(single_rank.history, two_ranks[case]["history"], strict=True):
        assert two_rank_metrics == pytest.approx(expected_metrics, abs=1e-4, nan_ok=True)
    # Adam hides a wrong factor in the gradient; its first moment does not.
    for name, engine in single_rank.backend.engines.items():
        expected = engine.state_dict()["exp_avg"].cpu()
        torch.testing.assert_close(two_ranks[case]["engines"][name]["exp_avg"], expected, rtol=1e-3, atol=1e-5)


def test_overlapped_equals_sequential_exactly_on_two_ranks(two_ranks):
    assert_same_weights(two_ranks["overlapped"]["weights"], two_ranks["sequential"]["weights"])


@pytest.mark.parametrize("case", ["bf16 zero 1", "bf16 zero 2"])
def test_zero_in_bf16_equals_stage_0(two_ranks, case):
    assert_same_weights(two_ranks[case]["weights"], two_ranks["bf16"]["weights"], 1e-4)


def test_gradients_reduced_in_16_bits_stay_close(two_ranks):
    actual, exact = (two_ranks[case]["engines"]["student"]["exp_avg"] for case in ("bf16 all-reduce", "overlapped"))
    assert 0 < (actual - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize("case", ["fp16 zero 1", "fp16 zero 2"])
def test_zero_in_fp16_equals_stage_0_through_clipping_and_an_overflow_on_one_rank(two_ranks, case):
    actual, reference = two_ranks[case], two_ranks["fp16 zero 0"]
    assert_same_weights(actual["weights"], reference["weights"], 1e-5)
    for name, state in reference["engines"].items():
        for key, expected in state.items():  # the two round their fp16 sums in another order
            assert (actual["engines"][name][key] - expected).double().norm() <= 2e-3 * expected.double().norm()
    student = actual["engines"]["student"]
    assert (student["step"], student["scale"]) == (STEPS - 1, INITIAL_SCALE / 2)


@pytest.mark.parametrize("case", CASES)
def test_a_step_uses_one_communicator_in_the_same_order_on_each_rank(two_ranks, case):
    first, second = ([event for event in events if event[0] == "collective"] for events in two_ranks[case]["events"])
    assert first == second
    assert len({group for _, group, _ in first}) == 1


@pytest.mark.parametrize("case", CASES)
def test_a_step_reads_from_the_device_only_to_skip_rejected_images(two_ranks, case):
    reads = [event for event in two_ranks[case]["events"][0] if event[0] == "host read"]
    assert len(reads) == int("skipping" in case), reads


@pytest.mark.parametrize("case", ["overlapped", "supcon", "mpl", "graphs", "graphs, supcon", "graphs, supervised"])
def test_most_all_reduces_start_before_the_backward_pass_ends(two_ranks, case):
    events = two_ranks[case]["events"][0]
    *_, start, end = (index for index, event in enumerate(events) if event[0] == "convolution backward")
    reduced_element_count = sum(event[2] for event in events[start:end] if event[0] == "collective")
    assert reduced_element_count >= 8 * 16 * 3 * 3  # the second convolution's weight, which is 84% of the encoder
