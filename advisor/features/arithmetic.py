"""Sets a step's arithmetic against the device's measured rate for matrix products."""

from advisor.model.profile import Arithmetic, Products
from advisor.model.recording import Profiling


def arithmetic_of(profiling: Profiling, step_ms: float) -> Arithmetic:
    if reason := _obstacle(profiling):
        return Arithmetic(not_measured=reason)
    flops = dict.fromkeys(profiling.rates.values(), 0.0)
    for key, count in profiling.breakdown.count.flops.items():
        flops[profiling.rates[key]] += count
    products = [Products(**dict(rate), flops=count) for rate, count in flops.items() if count]
    least_ms = 1000 * sum(each.flops / each.flops_per_second for each in products)
    if least_ms > step_ms:
        return Arithmetic(not_measured="the step computed faster than the test products, so they show no limit")
    return Arithmetic(
        products=sorted(products, key=lambda each: -each.flops),
        threads=profiling.threads,
        least_ms=least_ms,
        share=least_ms / step_ms,
        is_bound=any(each.threads != profiling.threads for each in products),
    )


def _obstacle(profiling: Profiling) -> str | None:
    count = profiling.breakdown.count
    if reason := profiling.no_rates or count.doubt:
        return reason
    if profiling.threads is None and not count.on_gpu:
        return "the profiler saw no GPU events"
    if not count.flops:
        return "the step has no matrix products or convolutions" + " on the GPU" * count.on_gpu
    unknown = sorted(count.flops.keys() - profiling.rates.keys())
    return f"no rate could be measured for products in `{unknown[0]}`" if unknown else None
