"""Lists the models that speed.py and texts.py time, and takes each of them to an engine by several routes.

A stock route uses PyTorch's default export and plain TensorRT calls, with none of mgym's passes.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelgym_cli import OnnxExporter, TensorRTBuilder, calibrate
from modelgym_cli.trt.sdk import load_sdk

BATCHES = (1, 8, 32)
SEQUENCE = 128

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Route:
    """One way to run a model fast."""

    tool: str
    """stock, mgym or torch.compile."""
    variant: str = ""
    """A precision, `pin` for a profile for each batch size, or `fixed` for a stock fp16 engine of one shape."""
    batch: int | None = None
    """The only batch size that the route is made for, if it has one."""

    def __str__(self) -> str:
        return " ".join(str(word) for word in (self.tool, self.variant, self.batch) if word)

    @property
    def export_kind(self) -> str:
        """The ONNX file that it starts from: mgym's, or a stock one in fp32 or fp16."""
        if self.tool != "stock":
            return "mgym"
        return "fp32" if self.variant == "fp32" else "fp16"

    @property
    def is_extra(self) -> bool:
        """Whether a short run leaves it out."""
        return self.variant in ("fp32", "int8", "fp8", "fixed")


STOCK_FP16 = Route("stock", "fp16")
MGYM_FP16 = Route("mgym", "fp16")
MGYM_PIN = Route("mgym", "pin")
PINNED_ROUTES = (MGYM_PIN,)
COMMON_ROUTES = (STOCK_FP16, MGYM_FP16, MGYM_PIN)
FIXED_ROUTES = tuple(Route("stock", "fixed", batch) for batch in BATCHES)
COMPILED_ROUTES = tuple(Route("torch.compile", batch=batch) for batch in BATCHES)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A transformers architecture, and what is measured on it."""

    class_name: str
    config: dict[str, object]
    """Its settings beyond the class's defaults."""
    inputs: tuple[str, ...]
    routes: tuple[Route, ...] = COMMON_ROUTES
    """What speed.py times. A model that is only for texts.py has none."""
    times_runtime: bool = False
    """Whether `Engine.run` and loading are timed on it too."""
    is_mean_pooled: bool = False
    """Whether it gives the mean of its tokens' vectors, as a sentence encoder does."""


TEXT = ("input_ids", "attention_mask")
IMAGE = ("pixel_values",)
TINY = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
MODELS = {
    "bert": Model(
        class_name="BertForSequenceClassification",
        config={"num_labels": 10},
        inputs=(*TEXT, "token_type_ids"),
        routes=(
            *COMMON_ROUTES,
            Route("stock", "fp32"),
            *FIXED_ROUTES,
            Route("mgym", "int8"),
            Route("mgym", "fp8"),
            *COMPILED_ROUTES,
        ),
        times_runtime=True,
    ),
    "vit": Model(
        class_name="ViTForImageClassification",
        config={"num_labels": 1000},
        inputs=IMAGE,
        routes=(*COMMON_ROUTES, *COMPILED_ROUTES),
    ),
    "resnet": Model(
        class_name="ResNetForImageClassification",
        config={"num_labels": 1000},
        inputs=IMAGE,
        routes=(*COMMON_ROUTES, *COMPILED_ROUTES),
    ),
    "distilbert": Model(class_name="DistilBertForSequenceClassification", config={"num_labels": 10}, inputs=TEXT),
    "gpt2": Model(class_name="GPT2LMHeadModel", config={"use_cache": False}, inputs=TEXT),
    "minilm": Model(
        class_name="BertModel",
        config={"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536},
        inputs=(*TEXT, "token_type_ids"),
        routes=(),
        is_mean_pooled=True,
    ),
    # These only show quickly that the benchmarks run. Their timings mean nothing.
    "tiny-pooled": Model(
        class_name="BertModel", config=TINY, inputs=(*TEXT, "token_type_ids"), routes=(), is_mean_pooled=True
    ),
    "tiny": Model(
        class_name="BertForSequenceClassification",
        config=TINY,
        inputs=(*TEXT, "token_type_ids"),
        routes=(*COMMON_ROUTES, FIXED_ROUTES[0], Route("mgym", "int8"), COMPILED_ROUTES[0]),
        times_runtime=True,
    ),
}
DEFAULT_MODELS = [name for name, model in MODELS.items() if model.routes and name != "tiny"]


def onnx_path(work: Path, model: str, export_kind: str) -> Path:
    """Return where an export is written."""
    return work / f"{model}-{export_kind}.onnx"


def engine_path(work: Path, model: str, route: Route | str) -> Path:
    """Return where a route's engine is written."""
    return work / f"{model}-{str(route).replace(' ', '-')}.engine"


def make_feed(model: str, batch: int, length: int = SEQUENCE) -> Feed:
    """Return seeded inputs for the model: images, or texts with no padding."""
    rng = np.random.default_rng(batch)
    names = MODELS[model].inputs
    if names == IMAGE:
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 30000, (batch, length))
    arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {name: arrays[name] for name in names}


def seeded_module(model: str):
    """Return the PyTorch model, with the same random weights in every process."""
    import torch
    import transformers

    model_class = getattr(transformers, MODELS[model].class_name)
    torch.manual_seed(0)
    module = model_class(model_class.config_class(**MODELS[model].config)).eval()
    # transformers starts biases at 0, and an exporter would drop additions that a trained model has.
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.02)
    return module


def export(work: Path, model: str, kind: str) -> None:
    """Write one ONNX file. `kind` is a route's `export_kind`."""
    module = seeded_module(model)
    target = onnx_path(work, model, kind)
    if kind == "mgym":
        module.save_pretrained(work / model)
        if MODELS[model].is_mean_pooled:
            add_mean_pooling(work / model)
        OnnxExporter.from_huggingface(work / model, output_path=target)
    else:
        export_stock(module, make_feed(model, 2, 16), target, kind)


def add_mean_pooling(checkpoint: Path) -> None:
    """Write the files with which sentence-transformers asks for mean pooling."""
    modules = [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "pooling"},
    ]
    (checkpoint / "modules.json").write_text(json.dumps(modules))
    (checkpoint / "pooling").mkdir(exist_ok=True)
    (checkpoint / "pooling" / "config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))


def export_stock(module, feed: Feed, target: Path, precision: str) -> None:
    """Export with PyTorch's defaults, for any batch size and text length."""
    import torch

    dtype = {"fp32": torch.float32, "fp16": torch.float16}[precision]
    examples = {}
    axes = {}
    for name, array in feed.items():
        tensor = torch.from_numpy(array)
        examples[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
        axes[name] = {0: "batch", 1: "sequence"} if tensor.ndim == 2 else {0: "batch"}
    torch.onnx.export(
        module.to(dtype), (), target, kwargs=examples, dynamic_shapes=axes, output_names=["logits"], verbose=False
    )


def build(work: Path, model: str, route: Route) -> None:
    """Build the route's engine from its export. torch.compile has none to build."""
    source = onnx_path(work, model, route.export_kind)
    engine = engine_path(work, model, route)
    if route.tool == "stock":
        build_stock(source, engine, model, route.batch)
    elif route.tool == "mgym":
        build_mgym(source, engine, model, route.variant)


def build_stock(source: Path, engine: Path, model: str, fixed_batch: int | None) -> None:
    """Build with plain TensorRT calls, for one batch size or else for 1 to 32 tuned for 8."""
    trt = load_sdk().api
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):
        raise RuntimeError(parser.get_error(0))
    if fixed_batch:
        smallest = usual = largest = make_feed(model, fixed_batch)
    else:
        smallest = make_feed(model, 1, length=1)
        usual = make_feed(model, 8)
        largest = make_feed(model, 32)
    profile = builder.create_optimization_profile()
    for name in usual:
        profile.set_shape(name, smallest[name].shape, usual[name].shape, largest[name].shape)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    engine.write_bytes(builder.build_serialized_network(network, config))


def build_mgym(source: Path, engine: Path, model: str, variant: str) -> None:
    """Build with mgym: by its defaults, with pinned batch sizes, or in 8 bits from a calibration table."""
    if variant in ("int8", "fp8"):
        table = engine.with_suffix(".cache")
        method = "mse" if variant == "int8" else "minmax"
        calibrate(source, [make_feed(model, 8)], table, method=method, all_tensors=True)
        builder = TensorRTBuilder(variant, calib_table=table)
    elif variant == "pin":
        builder = TensorRTBuilder(pins=[{"batch": batch} for batch in BATCHES])
    else:
        builder = TensorRTBuilder()
    builder.build(source, engine)
