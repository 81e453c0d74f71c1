"""Sets the ranks of one job side by side."""

from pathlib import Path
from statistics import median
from typing import Literal

from advisor.model.trace import RankProfile, Straggler, TraceProfile

MIN_STRAGGLER_SHARE = 0.05


def combine_ranks(profiles: dict[Path, TraceProfile]) -> TraceProfile:
    """Describes the straggler, since its trace holds the cause, or else the lowest rank."""
    world_size = list(profiles.values())[-1].world_size
    latest = {profile.rank or 0: path for path, profile in profiles.items() if profile.world_size == world_size}
    ranks = [_rank_profile(rank, profiles[path]) for rank, path in sorted(latest.items())]
    straggler = _find_straggler(ranks)
    path = latest[straggler.rank if straggler else min(latest)]
    notes = list(profiles[path].notes)
    if skipped := len(profiles) - len(latest):
        notes.append(
            f"Left out {skipped} of {len(profiles)} traces, from earlier cycles or other runs. "
            f"Figures are for {path.name}. To set two runs against each other, use `advisor compare`."
        )
    if world_size and len(ranks) < world_size:
        notes.append(f"Read {len(ranks)} of {world_size} ranks. A straggler among the others cannot be seen.")
    update = {"ranks": ranks if len(ranks) > 1 else [], "straggler": straggler, "notes": notes}
    return profiles[path].model_copy(update=update)


def _rank_profile(rank: int, profile: TraceProfile) -> RankProfile:
    return RankProfile(
        rank=rank,
        step_ms=profile.step_ms,
        loader_wait_ms=profile.loader_wait_ms,
        gpu_busy_share=profile.gpu_busy_share,
        compute_ms=profile.gpu.compute_ms if profile.gpu else None,
        communication_ms=profile.communication.ms if profile.communication else None,
    )


def _find_straggler(ranks: list[RankProfile]) -> Straggler | None:
    # Collectives make all ranks' steps equally long, so step times cannot tell who is late.
    others = sorted((rank for rank in ranks if rank.communication_ms), key=lambda rank: rank.communication_ms or 0)
    if len(others) < 2:
        return None
    late = others.pop(0)
    wait_ms = -_excess(late, others, "communication_ms")
    if not late.step_ms or wait_ms < MIN_STRAGGLER_SHARE * late.step_ms:
        return None
    loader, compute = _excess(late, others, "loader_wait_ms"), _excess(late, others, "compute_ms")
    causes: dict[Literal["loader", "compute", "host"], float] = {
        "loader": loader,
        "compute": compute,
        "host": wait_ms - loader - compute,
    }
    phase = max(causes, key=causes.__getitem__)
    return Straggler(rank=late.rank, phase=phase, wait_ms=wait_ms, share=wait_ms / late.step_ms)


def _excess(rank: RankProfile, others: list[RankProfile], figure: str) -> float:
    known = [value for other in others if (value := getattr(other, figure)) is not None]
    own = getattr(rank, figure)
    return float(own - median(known)) if known and own is not None else 0
