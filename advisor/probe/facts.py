"""What the script built and how it set torch up, each with the place where it happened."""

import copy
import inspect
import os
import sys
from collections.abc import Callable, Sized
from typing import Any

from . import machine
from .frameworks import hydra, supply
from .frameworks.copies import replace_copies
from .frameworks.owners import Owners
from .imports import when_imported, wrap
from .session import Session
from .sites import identity
from .variables import named_values, type_name
from .work import Event, Work, tensors_in

CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
MOST_DATASETS_AT_A_SITE = 6
Fact = dict[str, Any]


class Facts:
    def __init__(self, session: Session, work: Work) -> None:
        self.session, self.sites, self.work = session, session.sites, work
        self.loaders: dict[Any, Fact] = {}
        self.optimizers: list[tuple[Any, Fact]] = []
        self.models: list[tuple[Any, Fact]] = []
        self.options: list[Fact] = []
        self.configs: list[str] = []
        self.settings: Fact | None = None
        self.forward_settings: Fact = {}
        self.checkpoints: list[list[str]] = []
        self._loader_by_dataset: dict[tuple[int, int], Fact] = {}
        self._datasets_at: dict[Any, list[int]] = {}
        self.built: list[tuple[Any, Fact]] = []
        """A copy of each loader, without its workers. It also keeps ids from being used twice."""
        self.owners = Owners(self.sites)
        self.hydra_layers: list[dict[str, str]] = []
        hydra.watch_layers(self.hydra_layers)
        work.before.append(self._see)
        when_imported("safetensors.torch", self._watch_safetensors)
        when_imported("torch", self._install)
        when_imported("argparse", self._watch_options)
        sys.addaudithook(self._audit)

    def loader(self, source: Any) -> Fact | None:
        """The record for a loader or its iterator."""
        dataset = source._dataset if hasattr(source, "_dataset") else source.dataset
        return self._loader_by_dataset.get((id(dataset), id(source._index_sampler)))

    def model_index(self, module: Any) -> int:
        for index, (model, _) in enumerate(self.models):
            if model is module:
                return index
        self.models.append((module, self._describe_model(module)))
        return len(self.models) - 1

    def parameters(self) -> list[Any]:
        """Everything that is trained or might be, each once, in an order that a patch keeps."""
        found = [p for model, _ in self.models for p in model.parameters()]
        found += [p for optimizer, _ in self.optimizers for group in optimizer.param_groups for p in group["params"]]
        return list({id(p): p for p in found if not self.work.torch.nn.parameter.is_lazy(p)}.values())

    def _install(self, torch: Any) -> None:
        def after(owner: Any, name: str, note: Callable[[Any], None]) -> None:
            @wrap(owner, name)
            def _(original: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(subject, *args, **kwargs)
                note(subject)
                return result

        after(torch.utils.data.DataLoader, "__init__", self._note_loader)
        after(torch.optim.Optimizer, "__init__", self._note_optimizer)
        after(torch.optim.Optimizer, "load_state_dict", self._note_loaded_state)

        self._watch_saving(torch, "save")

    def _watch_safetensors(self, module: Any) -> None:
        original = module.save_file
        self._watch_saving(module, "save_file")
        replace_copies(original, module.save_file, "safe_save_file")

    def _watch_saving(self, module: Any, name: str) -> None:
        @wrap(module, name)
        def _(save: Any, *args: Any, **kwargs: Any) -> None:
            save(*args, **kwargs)
            if len(self.checkpoints) < 8:
                self.checkpoints.append(_layout(args[0] if args else kwargs.get("obj", kwargs.get("tensors")), ""))

    def _place_of(self, built: Any) -> Fact:
        if trainer := supply.built_by_trainer(self.sites, built):
            return self.owners.place_of(trainer.args) | {"by_trainer": True}
        supplied = supply.supply_of(self.sites, built)
        # A library's function, such as `create_loader`, may hand keywords on. The gate sees whether it did.
        return {"stack": self.sites.stack(), "supply": {} if supplied["kind"] == "library" else supplied}

    def _note_loader(self, loader: Any) -> None:
        original = supply.rebuilt_from(self.sites, loader)
        fact = self.loader(original) if hasattr(original, "_index_sampler") else None
        fact = fact or self._describe_loader(loader)
        self.built.append((copy.copy(loader), fact))
        self._loader_by_dataset[id(loader.dataset), id(loader._index_sampler)] = fact

    def _describe_loader(self, loader: Any) -> Fact:
        place, data = self._place_of(loader), self.work.torch.utils.data
        key = self._key_in_trainer(loader, place) if place.get("by_trainer") else self._key_at_call(loader, place)
        fact = self.loaders.setdefault(key, {**place, "built": 0, "batches": 0})
        fact["built"] = 1 if place.get("by_trainer") else fact["built"] + 1
        fact.update(
            type=type_name(loader),
            dataset_type=type_name(loader.dataset),
            workers=loader.num_workers,
            persistent=loader.persistent_workers,
            pin_memory=loader.pin_memory,
            prefetch_factor=loader.prefetch_factor,
            batch_size=loader.batch_size,
            default_collate=loader.collate_fn is data.default_collate,
            has_worker_init=loader.worker_init_fn is not None and not place.get("by_trainer"),
            is_stream=isinstance(loader.dataset, data.IterableDataset),
        )
        return fact

    def _key_at_call(self, loader: Any, place: Fact) -> Any:
        call = identity(place["stack"]), place["supply"].get("key")
        datasets = self._datasets_at.setdefault(call, [])
        if id(loader.dataset) not in datasets and len(datasets) < MOST_DATASETS_AT_A_SITE:
            datasets.append(id(loader.dataset))
        return call, datasets.index(id(loader.dataset)) if id(loader.dataset) in datasets else len(datasets) - 1

    def _key_in_trainer(self, loader: Any, place: Fact) -> Any:
        """The Trainer builds a loader for each evaluation, unless its workers persist. Either way it counts as one."""
        size = len(loader.dataset) if isinstance(loader.dataset, Sized) else id(loader.dataset)
        return identity(place["stack"]), type(loader.sampler), type(loader.dataset), size

    def _note_optimizer(self, optimizer: Any) -> None:
        if not any(known is optimizer for known, _ in self.optimizers):
            accepted = inspect.signature(type(optimizer).__init__).parameters
            fact = {**self._place_of(optimizer), "type": type_name(optimizer), "steps": 0}
            self.optimizers.append((optimizer, fact | {"accepts": [n for n in ("fused", "foreach") if n in accepted]}))

    def _note_loaded_state(self, optimizer: Any) -> None:
        for known, fact in self.optimizers:
            if known is optimizer:
                fact["state_loaded"] = True

    def _watch_options(self, argparse: Any) -> None:
        declared: dict[int, tuple[Any, Fact]] = {}

        @wrap(argparse._ActionsContainer, "add_argument")
        def _(add: Any, *args: Any, **kwargs: Any) -> Any:
            action = add(*args, **kwargs)
            if self.sites.called_by_user():
                fact = {"name": action.dest, "flags": action.option_strings, "site": self.sites.stack()[0]}
                declared[id(action)] = action, fact
                self.options.append(fact)
            return action

        @wrap(argparse.ArgumentParser, "_get_values")
        def _(convert: Any, parser: Any, action: Any, words: list[str]) -> Any:
            if id(action) in declared:
                declared[id(action)][1]["given"] = " ".join(words)
            return convert(parser, action, words)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(CONFIG_SUFFIXES) and not arguments[2] & 3:
            file = self.sites.user_file(os.path.abspath(arguments[0]))
            if file and file not in self.configs and self.settings is None:
                self.configs.append(file)

    def _see(self, event: Event) -> None:
        if event.kind == "data" and hasattr(event.subject, "__next__") and (loader := self.loader(event.subject)):
            loader["batches"] += 1
        elif event.kind == "forward":
            event.notes["model"] = self.model_index(event.subject)
            fact = self.models[event.notes["model"]][1]
            fact["autocast"] = fact.get("autocast") or self._autocast()
            first = next(tensors_in(event.arguments), None)
            fact.setdefault("input_shapes", [])
            if first is not None and not first.is_nested and list(first.shape) not in fact["input_shapes"]:
                fact["input_shapes"] = [*fact["input_shapes"], list(first.shape)][:20]
            self.forward_settings = self.forward_settings or self._read_settings()
        elif event.kind == "backward" and self.settings is None:
            self.settings = self._read_settings()
        elif event.kind == "update":
            self._note_optimizer(event.subject)
            fact = next(fact for known, fact in self.optimizers if known is event.subject)
            if not fact["steps"]:
                fact.update(self._describe_optimizer(event.subject))
            fact["steps"] += 1

    def _autocast(self) -> str | None:
        torch = self.work.torch
        on = (str(torch.get_autocast_dtype(device)) for device in ("cuda", "cpu") if torch.is_autocast_enabled(device))
        return next(on, None)

    def _describe_optimizer(self, optimizer: Any) -> Fact:
        group = optimizer.param_groups[0]
        tensors = [p for group in optimizer.param_groups for p in group["params"]]
        return {
            "fused": group.get("fused"),
            "foreach": group.get("foreach"),
            "device": tensors[0].device.type,
            "tensors": len(tensors),
            "dense_floats": all(p.is_floating_point() and (p.grad is None or not p.grad.is_sparse) for p in tensors),
            "contiguous": all(p.is_contiguous() for p in tensors),
        }

    def _describe_model(self, model: Any) -> Fact:
        names = []
        for frame in self.sites.frames():
            name = next((name for name, value in named_values(frame) if value is model), None)
            if name:
                scope = "global" if name.partition(".")[0] not in frame.f_locals else "local"
                names.append({"site": self.sites.of(frame), "name": name, "scope": scope})
        return {"type": type_name(model), "names": names}

    def _measure_model(self, model: Any) -> Fact:
        torch = self.work.torch
        tensors = [p for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
        kernels = [p for p in tensors if p.dim() == 4 and p.shape[1] > 1 and p.shape[2:].numel() > 1]
        optimized = {id(p) for o, _ in self.optimizers for group in o.param_groups for p in group["params"]}
        unoptimized = [(n, p) for n, p in model.named_parameters() if p.requires_grad and id(p) not in optimized]
        return {
            "parameters": sum(p.numel() for p in tensors),
            "trainable_parameters": sum(p.numel() for p in tensors if p.requires_grad),
            "size_bytes": sum(p.numel() * p.element_size() for p in tensors),
            "device": str(tensors[0].device) if tensors else "cpu",
            "dtype": str(tensors[0].dtype).removeprefix("torch.") if tensors else "float32",
            "layers": sorted({type(module).__name__ for module in model.modules()}),
            "channels_last": any(not p.is_contiguous() for p in kernels),
            "highest_rank": max((t.dim() for t in (*tensors, *model.buffers())), default=0),
            "compiled": hasattr(model, "_orig_mod") or model._compiled_call_impl is not None,
            "optimized": [name for name, p in model.named_parameters() if id(p) in optimized],
            "unoptimized": [name for name, p in unoptimized if p.grad is not None],
            "keys": _layout(model.state_dict(), ""),
            "ddp": _ddp_options(model),
        }

    def _read_settings(self) -> Fact:
        torch, multiprocessing = self.work.torch, sys.modules["multiprocessing"]
        gpu = next((torch.cuda.get_device_properties(index) for index in machine.used_gpus()), None)
        try:
            tf32 = torch.backends.cuda.matmul.allow_tf32
        except RuntimeError:  # the script uses `fp32_precision`, which the older flag cannot express
            tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return {
            "torch": torch.__version__,
            "threads": torch.get_num_threads(),
            "anomaly": torch.is_anomaly_enabled(),
            "cudnn_enabled": torch.backends.cudnn.enabled,
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "deterministic": torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
            "tf32": tf32,
            "launch_blocking": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            "validates_distributions": torch.distributions.Distribution._validate_args,
            "start_method": multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0],
            "cpu_bf16": bool(torch.backends.mkldnn.is_available() and _has_bf16_units()),
            "gpu_available": bool(gpu or torch.cuda.is_available()),
            "gpu": gpu and {"name": gpu.name, "capability": (gpu.major, gpu.minor), "bytes": gpu.total_memory},
            "rocm": bool(torch.version.hip),
            "world_size": torch.distributed.get_world_size() if distributed else 1,
            "backend": str(torch.distributed.get_backend()) if distributed else None,
        }

    def result(self) -> Fact:
        return {
            "loaders": list(self.loaders.values()),
            "optimizers": [fact for _, fact in self.optimizers],
            "models": [fact | self._measure_model(model) for model, fact in self.models],
            "options": self.options,
            "configs": self.configs,
            "frameworks": self.owners.in_use,
            "hydra": self.hydra_layers,
            "settings": self.settings or self.forward_settings or None,
            "checkpoints": self.checkpoints,
            "sources": sorted({f for f in self.sites.files.values() if f and f.endswith((".py", ".ipynb"))}),
        }


def _ddp_options(model: Any) -> Fact | None:
    if not hasattr(type(model), "no_sync"):
        return None
    return {name: getattr(model, name, None) for name in ("find_unused_parameters", "gradient_as_bucket_view")}


def _has_bf16_units() -> bool:
    if sys.platform != "linux":
        return False
    with open("/proc/cpuinfo") as cpus:
        return any(word.endswith("bf16") for word in cpus.read(8192).split())


def _layout(value: Any, prefix: str, depth: int = 4) -> list[str]:
    """The names, shapes and types of the tensors in a checkpoint."""
    if hasattr(type(value), "state_dict") and hasattr(type(value), "forward"):
        return [f"{prefix}{type(value).__name__}", *_layout(value.state_dict(), prefix, depth)]
    if hasattr(type(value), "grad_fn"):
        return [f"{prefix} {list(value.shape)} {value.dtype}"]
    if not isinstance(value, dict) or not depth:
        return []
    return [line for key, inner in value.items() for line in _layout(inner, f"{prefix}/{key}", depth - 1)]
