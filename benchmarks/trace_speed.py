"""Times the trace reader beside torch-tb-profiler and HolisticTraceAnalysis, and on ever larger traces.

    python benchmarks/trace_speed.py TRACE... [--rivals PYTHON] [--scale]

PYTHON belongs to an environment with both rivals. Each reading runs in a new process, on the same
uncompressed file. Time excludes imports, and memory is the peak resident size, which includes them.
"""

import argparse
import gzip
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

Reader = Callable[[Path], object]
GIGABYTE = 10**9


def load_advisor() -> Reader:
    from advisor.features.kineto import read_traces

    return lambda path: read_traces([path])


def load_tb_profiler() -> Reader:
    from torch_tb_profiler.profiler.data import RunProfileData
    from torch_tb_profiler.profiler.run_generator import RunGenerator

    def read(path: Path) -> object:
        data = RunProfileData.parse("worker", None, str(path), str(path.parent))
        return RunGenerator("worker", None, data).generate_run_profile()

    return read


def load_hta() -> Reader:
    from hta.trace_analysis import TraceAnalysis

    def read(path: Path) -> object:
        analysis = TraceAnalysis({0: str(path)}, str(path.parent), include_last_profiler_step=True)
        return analysis.get_temporal_breakdown(visualize=False)

    return read


READERS = {"advisor": load_advisor, "torch-tb-profiler": load_tb_profiler, "HolisticTraceAnalysis": load_hta}


def read_once(reader: str, path: Path) -> None:
    read = READERS[reader]()
    start = time.perf_counter()
    read(path)
    print(json.dumps([time.perf_counter() - start, peak_bytes()]))


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the parent's peak.
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024


def measure(pythons: dict[str, str], path: Path, label: str, repeats: int) -> None:
    runs: dict[str, list[list[float]]] = {reader: [] for reader in pythons}
    for _ in range(repeats):
        for reader, python in pythons.items():
            done = subprocess.run([python, __file__, "--read", reader, str(path)], capture_output=True, text=True)
            if done.returncode:
                print(f"{reader} failed on {label}: {done.stderr.splitlines()[-1:]}")
            else:
                runs[reader].append(json.loads(done.stdout.splitlines()[-1]))
    for reader, results in runs.items():
        if results:
            seconds, peaks = zip(*results, strict=True)
            print(
                f"{label} ({path.stat().st_size / 1e6:.0f} MB), {reader}: {statistics.median(seconds):.2f} s "
                f"({min(seconds):.2f}-{max(seconds):.2f}), {max(peaks) / 1e6:.0f} MB",
                flush=True,
            )


def write_repeated(source: Path, target: Path, size: int) -> None:
    """Plays the trace's events again and again, each time later and with new ids, up to `size` bytes."""
    header = json.loads(source.read_bytes())
    events = header.pop("traceEvents")
    timed = [event for event in events if event.get("ph") == "X"]
    period = max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed)
    ids = [(event["args"], key) for event in timed for key in ("correlation", "Sequence number") if "args" in event]
    ids = [(args, key) for args, key in ids if key in args]
    id_period = 1 + max((args[key] for args, key in ids), default=0)
    with target.open("w") as file:
        file.write(json.dumps(header | {"traceEvents": []}).removesuffix("]}"))
        separator = ""
        while file.tell() < size:
            file.write(separator + json.dumps(events)[1:-1])
            separator = ","
            for event in events:
                event["ts"] = round(event.get("ts", 0) + period, 3)
            for args, key in ids:
                args[key] += id_period
        file.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--rivals", metavar="PYTHON")
    parser.add_argument("--scale", action="store_true", help="also read the last trace repeated, up to 1 GB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--read", choices=READERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        read_once(options.read, options.traces[0])
        return
    ours = {"advisor": sys.executable}
    pythons = dict.fromkeys(READERS, options.rivals) | ours if options.rivals else ours
    with tempfile.TemporaryDirectory() as folder:
        plain, repeated = Path(folder, "trace.json"), Path(folder, "repeated.json")
        for trace in options.traces:
            plain.write_bytes(gzip.decompress(trace.read_bytes()) if trace.suffix == ".gz" else trace.read_bytes())
            measure(pythons, plain, trace.name, options.repeats)
        if options.scale:
            for size in (plain.stat().st_size // 2, 10 * plain.stat().st_size, GIGABYTE):
                write_repeated(plain, repeated, size)
                measure(ours, repeated, "repeated", options.repeats)


if __name__ == "__main__":
    main()
