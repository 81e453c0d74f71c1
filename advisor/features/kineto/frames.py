"""Tells the user's Python frames from those of libraries."""

import re
import sys
from functools import lru_cache

# The profiler strips `site-packages/` from paths, so a library can only be told by its name.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchtext", "torchdata", "torchmetrics", "torchrec", "triton"),
    *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "accelerate", "deepspeed", "apex"),
    *("transformers", "diffusers", "datasets", "peft", "timm", "einops", "flash_attn", "xformers"),
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "typing_extensions", "IPython", "ipykernel"),
    *("tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "hydra", "omegaconf"),
}
_INSTALLED = re.compile(r"(?:site|dist)-packages/|/lib/python\d|torchinductor_")
_FRAME = re.compile(r"([^<].*?)[(:](\d+)(?:\): |$)")


@lru_cache(maxsize=2**14)
def user_place(stack: str) -> str | None:
    """`file:line` of the first user frame. Frames are `file(line): function` or `file:line`, innermost first."""
    for frame in stack.split(";"):
        if match := _FRAME.match(frame):
            file = match[1].replace("\\", "/")
            if file.split("/")[0].removesuffix(".py") not in _LIBRARIES and not _INSTALLED.search(file):
                return f"{file}:{match[2]}"
    return None
