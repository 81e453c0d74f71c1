"""Reports of each kind, for testing the renderers. Every figure here is invented."""

import math
from datetime import UTC, datetime
from typing import Any

from advisor.model.base import Record
from advisor.model.ledger import Ledger, LedgerLine, LedgerRow
from advisor.model.profile import LineTime, MemoryTrend, ModelSummary, ModuleTime, Phases, Profile
from advisor.model.report import (
    Cost,
    Environment,
    Finding,
    GateCheck,
    GateResult,
    Measurement,
    OptionalFix,
    Recommendation,
    Report,
    RuleOutcome,
    Speedup,
    Summary,
    Trial,
)
from advisor.model.trace import TraceProfile

MB = 10**6
DIFF = """\
--- a/train.py
+++ b/train.py
@@ -40,3 +40,3 @@
     dataset = Photos(args.data, transform=augment)
-    loader = DataLoader(dataset, batch_size=64, shuffle=True)
+    loader = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=4, persistent_workers=True)
     model = Net().to(device)
"""
TRACEBACK = """\
Traceback (most recent call last):
  File "train.py", line 58, in <module>
    loss.backward()
RuntimeError: Trying to backward through the graph a second time
"""
LOSSES = [2.3 * math.exp(-step / 25) + 0.08 * math.sin(step * 1.7) for step in range(40)]
RULES = [
    RuleOutcome(
        rule="loader-stall", title="Waiting for data", why="While a batch loads, the model idles.", state="finding"
    ),
    RuleOutcome(rule="forced-cleanup", title="Clean-up in the loop", why="It walks every object.", state="passed"),
    RuleOutcome(rule="tf32", title="TF32 is off", why="Tensor cores idle.", state="not measured", reason="No GPU."),
    RuleOutcome(rule="straggler", title="A slow rank", why="Others wait.", state="not applicable", reason="One rank."),
]


def measurement(estimate: float, **changes: Any) -> Measurement:
    fields = {
        "verdict": "faster" if estimate > 1.1 else "inconclusive",
        "speedup": Speedup(estimate=estimate, low=estimate * 0.94, high=estimate * 1.06),
        "pairs": 6,
        "unit": "epoch",
        "before_ms": 48_000,
        "after_ms": 48_000 / estimate,
        "before_memory_bytes": 812 * MB,
        "after_memory_bytes": 1040 * MB,
        "one_off_seconds": 1.2,
    }
    return Measurement(**fields | changes)


def finding(rule: str, title: str, line: int | None, cost: Cost, **changes: Any) -> Finding:
    code = [row[1:] for row in DIFF.splitlines()[3:] if not row.startswith("+")]
    fields = {
        "file": "train.py" if line else None,
        "evidence": ["`Photos.__getitem__` takes 0.9 ms a sample.", "The loader has no workers."],
        "excerpt": list(enumerate(code, line - 1)) if line else [],
    }
    return Finding(rule=rule, title=title, line=line, cost=cost, **fields | changes)


def trial(rule: str, index: int, title: str, state: str, estimate: float | None, **changes: Any) -> Trial:
    checks = [
        GateCheck(name="Batches", passed=True, detail="every sample appears once an epoch"),
        GateCheck(name="Losses", passed=state != "rejected", detail="compared over two short epochs"),
    ]
    after = [loss + 0.03 * math.cos(step) for step, loss in enumerate(LOSSES)]
    effect = changes.pop("effect", "exact")
    gate = GateResult(
        passed=state != "rejected", effect=effect, checks=checks, losses_before=LOSSES, losses_after=after
    )
    fields = {
        "reason": "Faster, with the same result." if state == "kept" else "No gain clear of the noise.",
        "measurement": measurement(estimate) if estimate else None,
        "gate": gate if estimate else None,
    }
    return Trial(
        rule=rule, finding=index, title=title, effect=effect, state=state, diff=DIFF, edits=[], **fields | changes
    )


def profile(growth: int = 0) -> Profile:
    samples = [(step, min(600 + 40 * step, 812) * MB + growth * step) for step in range(40)]
    trend = MemoryTrend(
        device="host",
        samples=samples,
        peak_bytes=samples[-1][1],
        capacity_bytes=16_000 * MB,
        growth_bytes_per_step=growth,
        steps_until_full=14_000 * MB // growth if growth else None,
    )
    modules = [
        ModuleTime(
            name=name,
            type="Conv2d",
            parameters=count,
            input_shape=[64, 3, 32, 32],
            output_shape=None,
            calls=1,
            forward_ms=ms,
        )
        for name, count, ms in [("stem", 896, 9.0), ("body.0", 18_496, 6.5), ("head", 1_200_000, 0.04)]
    ]
    return Profile(
        phases=Phases(data_ms=58, forward_ms=16, backward_ms=24, optimizer_ms=7, other_ms=2),
        lines=[LineTime(file="train.py", line=52, code="for images, labels in loader:", hits=1, ms=58, share=0.54)],
        modules=modules,
        models=[
            ModelSummary(
                name="model",
                type="Net",
                parameters=1_219_392,
                trainable_parameters=1_219_392,
                size_bytes=5 * MB,
                device="cpu",
                dtype="float32",
            )
        ],
        memory=[trend],
    )


def report(**changes: Any) -> Report:
    fields = {
        "advisor_version": "0.1.0",
        "created": datetime(2026, 1, 5, 9, 30, tzinfo=UTC),
        "seconds": 112,
        "command": ["train.py", "--epochs", "90"],
        "environment": Environment(python="3.11.9", torch="2.4.0", cpu="Example CPU", cores=8, isolation="overlay"),
        "summary": Summary(
            steps=40, step_ms=107, loader_wait_share=0.54, gpu_busy_share=None, peak_memory_bytes=812 * MB
        ),
        "profile": profile(),
        "rules": RULES,
        "trace_file": "trace.json.gz",
    }
    return Report(**fields | changes)


def recommendation(rules: list[str], measured: Measurement, **changes: Any) -> Recommendation:
    fields = {"gain": "speed", "effect": "exact", "speedup": measured.speedup, "diff": DIFF}
    return Recommendation(rules=rules, measurement=measured, **fields | changes)


def large_gain() -> Report:
    return report(
        findings=[
            finding("loader-stall", "The model waits for its data", 41, Cost(share=0.54, ms_per_step=58)),
            finding("amp", "Convolutions run in fp32", 55, Cost(share=0.31, is_bound=True)),
            finding("compile", "Many small operators", 42, Cost()),
            finding("batch-size", "Small batches leave cores idle", 41, Cost()),
        ],
        trials=[
            trial("loader-stall", 0, "Load with 8 workers", "rejected", 1.7, reason="Samples came twice."),
            trial(
                "loader-stall",
                0,
                "Load with 4 workers",
                "kept",
                1.92,
                effect="random-stream",
                caveat="Tuned for 8 cores.",
            ),
            trial("amp", 1, "Autocast to bf16", "kept", 1.25, effect="precision", reason="Faster, within tolerance."),
            trial("compile", 2, "Compile the model", "out of budget", None, reason="Not tried.", budget_needed=239.2),
            trial(
                "batch-size", 3, "Double the batch", "optional", 1.14, effect="training", reason="Learns differently."
            ),
        ],
        recommended=recommendation(
            ["loader-stall", "amp"],
            measurement(2.37),
            effect="precision",
            phases_after=Phases(data_ms=3, forward_ms=13, backward_ms=20, optimizer_ms=7, other_ms=2),
            job_seconds_before=4320,
            job_seconds_after=1825,
        ),
        optional=[
            OptionalFix(
                rule="batch-size", trial=4, reason="It changes what is learned.", speedup=measurement(2.7).speedup
            )
        ],
    )


def ledger(**changes: Any) -> Ledger:
    def row(part: str, seconds: float, line: int, code: str, **fields: Any) -> LedgerRow:
        dearest = LedgerLine(file="train.py", line=line, code=code, seconds=0.9 * seconds)
        return LedgerRow(part=part, seconds=seconds, lines=[dearest], **fields)

    rows = [
        row("setup", 60, 12, "images = load(folder)"),
        row("steps", 1960, 57, "loss.backward()", times=40_000),
        row("data", 2320, 52, "for images, labels in loader:"),
        row("evaluation", 640, 71, "outputs = model(images)", times=80),
        row("saving", 20, 78, "torch.save(model, path)", times=80, bound="at most"),
    ]
    return Ledger(**{"scope": "job", "rows": rows, "seconds": 5000, "steps": 40_000, "step_seconds": 0.107} | changes)


def whole_job() -> Report:
    return large_gain().model_copy(update={"profile": profile().model_copy(update={"ledger": ledger()})})


def no_gain() -> Report:
    return report(
        findings=[finding("loader-stall", "The model waits for its data", 41, Cost(share=0.54, ms_per_step=58))],
        trials=[trial("loader-stall", 0, "Load with 2 workers", "inconclusive", 1.03)],
    )


def leak() -> Report:
    measured = measurement(1.01, before_memory_bytes=1750 * MB, after_memory_bytes=815 * MB)
    return report(
        profile=profile(growth=24 * MB),
        findings=[finding("retained-graph", "`total` keeps every step's graph", 61, Cost(bytes=24 * MB))],
        trials=[
            trial("retained-graph", 0, "Detach the loss", "kept", 1.01, reason="Frees the leak.", measurement=measured)
        ],
        recommended=recommendation(
            ["retained-graph"], measured, gain="memory", job_seconds_before=90, job_seconds_after=89
        ),
    )


def crash() -> Report:
    reason = "Gradients no longer flow into earlier steps."
    return report(
        summary=Summary(steps=None, step_ms=None, loader_wait_share=None, gpu_busy_share=None, peak_memory_bytes=None),
        profile=Profile(),
        crash=TRACEBACK,
        findings=[finding("rnn-history", "`hidden` carries its graph into the next step", 56, Cost())],
        trials=[
            trial("rnn-history", 0, "Detach `hidden` each step", "optional", None, effect="training", reason=reason)
        ],
        optional=[OptionalFix(rule="rnn-history", trial=0, reason=reason, speedup=None)],
    )


def trace_profile() -> TraceProfile:
    def span(kind: str, start_ms: float, ms: float) -> dict[str, Any]:
        return {"name": f"some {kind}", "kind": kind, "start_ms": start_ms, "ms": ms}

    site = {"file": "train.py", "line": 60}
    gpu = {
        "busy_ms": 8.4,
        "compute_ms": 8,
        "idle_ms": 11.6,
        "idle": {"loader_ms": None, "sync_ms": 1.4, "communication_ms": 0, "launch_ms": 10, "other_ms": 0.2},
        "kernel_launches": 300,
        "kernel_ms": 8,
        "median_kernel_us": 9,
        "kernels": [{"name": "void gemm<float>(float*)", "calls": 12, "device_ms": 6, "share": 0.75}],
        "math": [{"kind": "matmul", "precision": "fp32", "device_ms": 6, "share": 0.75}],
        "modules": [{"name": "Linear_0", "device_ms": 6, "fp32_ms": 6, "share": 0.75}],
        "blocked_ms": 3,
        "blocking_calls": [
            {
                "site": site,
                "operator": "aten::item",
                "call": "cudaStreamSynchronize",
                "kind": "read",
                "calls": 1,
                "blocked_ms": 3,
                "idle_after_ms": 1.4,
            }
        ],
        "pageable_upload_ms": 0.4,
        "pinned_upload_ms": 0,
        "copies": [
            {"site": None, "direction": "upload", "memory": "pageable", "calls": 2, "device_ms": 0.4, "bytes": None}
        ],
    }
    timeline = {
        "step_ms": 20,
        "host": [span("operator", 0, 15)],
        "device": [span("kernel", 9.6, 8.4)],
        "syncs": [span("sync", 15, 3)],
    }
    rank = {
        "rank": 1,
        "step_ms": 20,
        "loader_wait_ms": None,
        "gpu_busy_share": 0.42,
        "compute_ms": 8,
        "communication_ms": None,
    }
    return TraceProfile.model_validate(
        {
            "steps": 3,
            "gpu": gpu,
            "timeline": timeline,
            "ranks": [rank],
            "operators": [{"name": "aten::mm", "calls": 12, "host_self_ms": 1, "device_ms": 6, "share": 0.75}],
            "straggler": {"rank": 1, "phase": "host", "wait_ms": 2, "share": 0.1},
            "memory": [{"device": "cuda:0", "peak_allocated_bytes": 900 * MB, "peak_reserved_bytes": None}],
            "notes": ["Record with `with_stack=True` to see lines."],
        }
    )


def gpu_trace() -> Report:
    return report(
        kind="trace",
        command=["run.json.gz"],
        environment=Environment(gpu="Example GPU"),
        summary=Summary(steps=3, step_ms=20, loader_wait_share=None, gpu_busy_share=0.42, peak_memory_bytes=None),
        profile=Profile(trace=trace_profile()),
        findings=[
            finding(
                "host-sync",
                "The host waits for the GPU",
                None,
                Cost(share=0.07, is_bound=True),
                advice="Read less often.",
            )
        ],
        trace_file=None,
    )


def with_text(value: Any, text: str) -> Any:
    """A copy of a record with the text in every field that holds free text."""
    if isinstance(value, Record):
        free = [name for name, field in type(value).model_fields.items() if "Literal" not in str(field.annotation)]
        return value.model_copy(update={name: with_text(getattr(value, name), text) for name in free})
    if isinstance(value, list | tuple):
        return type(value)(with_text(item, text) for item in value)
    return text if isinstance(value, str) else value


SAMPLES = {sample.__name__: sample for sample in (large_gain, whole_job, no_gain, leak, crash, gpu_trace, report)}
