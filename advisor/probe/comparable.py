"""Takes out of a gate run what would differ between two forms of one model for no fault of either."""

from typing import Any

from .imports import wrap

ATTENTION_DROPOUT_POSITION = 4
FIRST_LOSS_SCALE = 2.0**12
"""From its usual start, a scaler skips the very steps that are compared while it searches downwards."""


class Comparable:
    def __init__(self, torch: Any) -> None:
        self.is_anchored = False
        self.torch = torch
        wrap(torch.nn.functional, "dropout")(self._dropout)
        wrap(torch.nn.functional, "scaled_dot_product_attention")(self._attention)

        @wrap(torch.amp.GradScaler, "__init__")
        def _(start: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
            start(scaler, *args, **kwargs)
            if scaler.is_enabled():
                scaler._init_scale = min(scaler._init_scale, FIRST_LOSS_SCALE)

    def _dropout(self, dropout: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        """A mask depends on layout and type, so it is drawn for plain fp32."""
        if input.is_nested or input.is_sparse or (input.is_contiguous() and input.element_size() > 2):
            return dropout(input, *args, **kwargs)
        plain = input.contiguous() if input.element_size() > 2 else input.float().contiguous()
        in_place = kwargs.get("inplace", args[2] if len(args) > 2 else False)
        return (input if in_place else self.torch.empty_like(input)).copy_(dropout(plain, *args, **kwargs))

    def _attention(self, attend: Any, *args: Any, **kwargs: Any) -> Any:
        """On a GPU each type has a kernel of its own, with a mask of its own, so anchored steps go without."""
        if not (args[0] if args else kwargs["query"]).is_cuda or not self.is_anchored:
            return attend(*args, **kwargs)
        if len(args) > ATTENTION_DROPOUT_POSITION:
            return attend(*args[:ATTENTION_DROPOUT_POSITION], 0.0, *args[ATTENTION_DROPOUT_POSITION + 1 :], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})


def jitter(torch: Any, weights: list[Any], size: float) -> None:
    """Move each weight by up to `size` of itself, as rounding it would."""
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        noise = torch.rand(weight.shape, generator=generator).mul_(2).sub_(1).to(weight.device)
        weight.data.addcmul_(weight.data, noise.to(weight.dtype), value=size)
