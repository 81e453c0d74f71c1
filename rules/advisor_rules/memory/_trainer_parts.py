"""Writes a Hugging Face Trainer that runs each batch in parts."""

import libcst as cst

from advisor.engine import Declined, Edit, Evidence
from advisor.model.weighing import WeighedLoss
from advisor.patching import edits, receiver

SUBCLASS = '''class {name}({base}):
    """Runs each batch in parts to save memory. The model divides each part's loss by the labels of the whole."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        step, parts = super().training_step, [inputs]
        rows, *others = {{tuple(getattr(value, {shape}, ())[:1]) for value in inputs.values()}}
        if rows and not others and num_items_in_batch is not None:
            starts = range(0, rows[0], {size})
            parts = [{{key: value[start : start + {size}] for key, value in inputs.items()}} for start in starts]
        return sum(step(model, part, num_items_in_batch) for part in parts)'''


class TrainerParts:
    """`gradient_accumulation_steps` would also change the Trainer's logs and the state that a resumed job reads."""

    def __init__(self, evidence: Evidence, loss: WeighedLoss) -> None:
        if not loss.is_made_of_ratios:
            raise Declined("the model does not divide its loss by the Trainer's count of labels")
        program = evidence.program
        trainers = list(program.things(receiver(evidence.source(loss.site).call_at(loss.site))))
        built = trainers[0].node if len(trainers) == 1 and trainers[0].kind == "made" else None
        if not isinstance(built, cst.Call) or not trainers[0].name.endswith("Trainer"):
            raise Declined("the trainer is not made by one call of a library's class")
        self.source, self.built = program.solved.source_of[built], built

    def edits(self, size: int) -> list[Edit]:
        source, base = self.source, self.built.func
        name = source.unused_name("TrainerInParts")
        code = SUBCLASS.format(name=name, base=source.code(base), size=size, shape=source.quoted("shape"))
        return [*edits.define_before(source, self.built, code), *edits.replace(source, base, name)]
