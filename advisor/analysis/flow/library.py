"""What the analysis knows of Python's and torch's own functions."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SAME_OBJECT = _words(
    "to cuda cpu float half double bfloat16 long int bool type type_as train eval detach numpy as_tensor asarray "
    "from_numpy pin_memory compile deepcopy Variable Parameter __enter__"
)
"""They may return what they were given."""
MAY_COPY = _words("reshape reshape_as flatten ravel contiguous")
"""They give a view or a copy, depending on how their input lies in memory."""
VIEWS = MAY_COPY | _words(
    "view view_as t transpose permute movedim swapaxes squeeze unsqueeze expand expand_as narrow select unflatten "
    "unfold diagonal split chunk unbind tensor_split as_strided"
)
PLAIN_RESULTS = _words(
    "len int float bool str repr range isinstance hasattr print round id format item size dim numel tolist join keys"
)
PLAIN_ATTRIBUTES = _words("shape dtype device ndim training requires_grad __name__")
SEQUENCES = _words(
    "list tuple set frozenset sorted reversed iter tqdm chain islice cycle deque filter dict OrderedDict"
)
"""They hold the items of what they were given."""
LAYER_LISTS = _words("Sequential ModuleList ModuleDict ParameterList ParameterDict")
WRAPS_LAYERS = _words(
    "DataParallel DistributedDataParallel Transformer TransformerEncoder TransformerDecoder TransformerEncoderLayer "
    "TransformerDecoderLayer"
)
"""torch's other layers are given only sizes and options."""
TENSOR_ATTRIBUTES = _words("weight bias data grad")
ADDS_ONE = _words("append appendleft add insert setdefault put __setitem__")
ADDS_MANY = _words("extend update")
TAKES_ONE = _words("pop popleft popitem get setdefault __getitem__ __next__")
CHANGES = ADDS_ONE | ADDS_MANY | _words("pop popleft popitem remove discard clear sort reverse fill set_transform")
CHANGES_ARGUMENT = _words("shuffle copyto fill_diagonal putmask all_reduce broadcast")
SETS_ATTRIBUTE = _words("add_module register_module register_buffer register_parameter set_submodule __setattr__")
WEIGHTS = _words("parameters buffers state_dict get_parameter get_buffer")
LAYERS = _words("modules children get_submodule")
OWN_ATTRIBUTES = _words("__dict__ _modules _parameters _buffers")
KEEPS_VALUES = _words("requires_grad_ share_memory_ retain_grad_")
METHODS = SAME_OBJECT | CHANGES | WEIGHTS | LAYERS | _words("apply zero_grad load_state_dict items values keys")


def is_in_place(name: str) -> bool:
    """By torch's convention, as in `add_`."""
    return name.endswith("_") and not name.endswith("__") and name not in KEEPS_VALUES


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def is_torch(name: str) -> bool:
    return name.partition(".")[0] in ("torch", "torchvision")


def is_optimizer(name: str) -> bool:
    return name.startswith("torch.optim.") and name.split(".")[2] not in ("lr_scheduler", "swa_utils")


def is_layer(name: str) -> bool:
    return (
        name.startswith("torch.nn.")
        and last_part(name)[:1].isupper()
        and last_part(name) not in ("Parameter", "Buffer")
    )


def is_loader(name: str) -> bool:
    return last_part(name) == "DataLoader"


def is_random(name: str) -> bool:
    last = last_part(name).rstrip("_")
    draws = ("rand", "bernoulli", "normal", "uniform", "multinomial", "poisson", "dropout", "choice", "shuffle", "perm")
    is_draw = last.lower().startswith(draws) and last not in ("normalize", "Normalize", "permute")
    return is_draw or last in ("integers", "sample", "standard_normal") or name.startswith(("random.", "numpy.random."))
