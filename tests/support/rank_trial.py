"""Per-rank script that runs a `StepHarness` for each case; rank 0 saves the results. Arguments: OUTPUT CASES_JSON."""

import json
import math
import sys

import pytest
import torch

from supcon_mpl.distributed import gradient_buckets as buckets
from supcon_mpl.distributed.context import init_distributed
from support.fake_cuda import install_fake_cuda, record_events
from support.steps import STEPS, StepHarness

if torch.cuda.device_count() == 1:  # NCCL rejects two ranks on one GPU
    torch.distributed.init_process_group("gloo")
buckets.BUCKET_ELEMENTS = 200  # so that a tiny network has several buckets
distributed = init_distributed()


def corrupt_batches(batches):
    if distributed.rank == 1:
        batches["unlabeled"].views[0].fill_(math.inf)


results = []
for settings in json.loads(sys.argv[2]):
    with pytest.MonkeyPatch.context() as patch:
        if settings.pop("graphs", False) and not distributed.on_gpu:
            install_fake_cuda(patch, distributed)
        corrupted_step = settings.pop("corrupted step", None)
        harness = StepHarness(settings, batchnorm=settings.get("model.sync_batchnorm", False))
        for step in range(STEPS - 1):
            harness.run_steps(1, corrupt_batches) if step == corrupted_step else harness.run_steps(1)
        events = []
        patch.setattr(harness.method, "step", record_events(events)(harness.method.step))
        harness.run_steps(1)
    states = {name: engine.state_dict() for name, engine in harness.backend.engines.items()}
    events = distributed.all_gather_object(events)
    results.append({"weights": harness.get_weights(), "history": harness.history, "engines": states, "events": events})
if distributed.is_main:
    torch.save(results, sys.argv[1])
