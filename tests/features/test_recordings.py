"""What a GPU's tests save must replay to the same findings. This script stays on the CPU, so any machine can tell."""

from dataclasses import replace

from cuda_scripts import SCRIPTS, load_recording, save_recording


def test_a_recording_replays_in_another_folder(lab, tmp_path_factory):
    probe, elsewhere = lab.probe(SCRIPTS["unused-gpu"]), tmp_path_factory.mktemp("replay")
    save_recording(probe.evidence, path := elsewhere / "unused-gpu.json.gz")
    replayed = replace(probe, evidence=load_recording(path, elsewhere))
    live, again = (each.pretending({"gpu_available": True}) for each in (probe, replayed))
    assert again.findings("idle-accelerator") == live.findings("idle-accelerator")
    assert again.patched(again.fix("idle-accelerator")) == live.patched(live.fix("idle-accelerator"))
