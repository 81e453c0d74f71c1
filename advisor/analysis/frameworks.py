"""Changes a setting that a framework owns, in the framework's own terms."""

import libcst as cst

from advisor.analysis.evidence import Evidence
from advisor.model.recording import Framework
from advisor.patching import edits
from advisor.patching.configs import Scalar
from advisor.patching.origins import Rewrite
from advisor.patching.source import Declined, Source

HAS_GPU = "torch.cuda.is_available"
LOOP_OWNERS = ("lightning", "transformers")


def named(evidence: Evidence, *names: str) -> Framework | None:
    return evidence.framework if evidence.framework and evidence.framework.name in names else None


def set_option(evidence: Evidence, framework: Framework, name: str, value: Scalar) -> Rewrite:
    """Set an option to a value that suits every machine. One that is passed on is changed where it comes from."""
    origins = evidence.origins
    if _is_computed(evidence, framework, name):
        origin = origins.origin_of(framework, name, framework.given[name]) if name in framework.given else None
        if not origin:
            raise Declined(f"the script works `{name}` out itself: set it to `{value}` there")
        return origin.set_to(value)
    return origins.give(framework, name, _spelled(_source(evidence, framework), value))


def set_on_gpu(
    evidence: Evidence,
    framework: Framework,
    name: str,
    value: Scalar,
    otherwise: Scalar,
    *,
    raises_on_cpu: bool = False,
    test: str = HAS_GPU,
) -> Rewrite:
    """Set an option to `value` where the function `test` says yes. Outside Python it cannot ask, and is set outright.

    `raises_on_cpu` keeps such a value out of files. A command is for the machine that it is run on.
    """
    if _is_computed(evidence, framework, name):
        change = set_option(evidence, framework, name, value)
        if change.edits and raises_on_cpu:
            raise Declined(f"the script has its own switch for `{name}`, which would fail without a GPU if it were on")
        return change
    source = _source(evidence, framework)
    if framework.supply.kind == "command" or (not raises_on_cpu and _is_configured(evidence, framework, name)):
        return evidence.origins.give(framework, name, _spelled(source, value))
    asks, imports = edits.reference(source, test)
    code = f"{asks}()"
    if (value, otherwise) != (True, False):
        code = f"{_spelled(source, value)} if {code} else {_spelled(source, otherwise)}"
    return Rewrite(imports) + evidence.origins.give(framework, name, code)


def _source(evidence: Evidence, framework: Framework) -> Source:
    if framework.supply.kind == "library" or not framework.stack:
        raise Declined("the framework is set up in installed code")
    return evidence.source(framework.stack[0])


def _is_configured(evidence: Evidence, framework: Framework, name: str) -> bool:
    outside = framework.supply.kind == "file" or evidence.origins.config_node(framework) is not None
    return outside and not evidence.origins.keyword(framework.stack, name)


def _is_computed(evidence: Evidence, framework: Framework, name: str) -> bool:
    """Whether the script passes something other than a literal."""
    in_code = framework.stack and framework.supply.kind in ("call", "hydra")
    place = evidence.origins.keyword(framework.stack, name) if in_code else None
    if not place or isinstance(place.node, cst.Integer | cst.SimpleString):
        return False
    return place.source.code(place.node) not in ("True", "False", "None")


def _spelled(source: Source, value: Scalar) -> str:
    return source.quoted(value) if isinstance(value, str) else repr(value)
