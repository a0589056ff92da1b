"""Times `mgym run` on a folder of JPEGs against PyTorch in fp16 with a DataLoader, on the same cores.

    python examples/benchmarks/photos.py WORK_FOLDER --prepare-only [--photos FOLDER]
    python examples/benchmarks/photos.py WORK_FOLDER

The first command exports a seeded ResNet-50, builds it with and without --uint8-images, and cuts JPEGs of about
500x375 from scikit-image's photos, or from those in a folder. The second reuses them. It also times `Engine.run` at
batch 32 against its GPU time. --per-image times preprocessing alone, on one core. With --no-engine, ONNX Runtime
stands for the engines and PyTorch runs in fp32 on the CPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from pathlib import Path

import numpy as np
import routes
from PIL import Image

import modelgym_cli
from modelgym_cli.data.images import ImageReader
from modelgym_cli.data.pixels import simd
from modelgym_cli.data.processor import Processor
from modelgym_cli.tensors.signature import Signature, TensorSpec

MODEL = "resnet"
BATCH = 32
ROUNDS = 2
CORES = len(os.sched_getaffinity(0))
PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
DISTINCT_JPEGS = 256
# The settings of microsoft/resnet-50.
PROCESSOR = {
    "image_processor_type": "ConvNextImageProcessor",
    "size": {"shortest_edge": 224},
    "crop_pct": 0.875,
    "resample": 3,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}
BUILD_FLAGS = {"uint8": ["--uint8-images"], "float": []}
PEER = "PyTorch, DataLoader"
MIN_SPEEDUP = 1.5
MAX_OVERHEAD = 1.5
MAX_ERROR = 0.02


def write_jpegs(folder: Path, photos: list[Path], count: int) -> None:
    """Write random crops of the photos, a quarter of them upright. Most files are links to earlier ones."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"{index:06}.jpg"
        if index >= DISTINCT_JPEGS:
            path.hardlink_to(folder / f"{index % DISTINCT_JPEGS:06}.jpg")
            continue
        photo = Image.open(photos[index % len(photos)]).convert("RGB")
        box = np.tile(photo.size, 2) * (random.uniform(0, 0.1, 4) + np.array([0, 0, 0.9, 0.9]))
        size = (500, int(random.integers(350, 401)))
        photo.resize(size[::-1] if index % 4 == 3 else size, box=tuple(box)).save(path, quality=90)


def prepare(work: Path, photos: Path | None, count: int, with_engines: bool) -> None:
    """Make whatever the work folder lacks."""
    if not (work / "jpegs").exists():
        files = sorted(photos.iterdir()) if photos else [resources.files("skimage") / "data" / name for name in PHOTOS]
        write_jpegs(work / "jpegs", files, count)
    onnx = routes.onnx_path(work, MODEL, "mgym")
    if not onnx.exists():
        (work / MODEL).mkdir(exist_ok=True)
        (work / MODEL / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
        routes.export(work, MODEL, "mgym")
    engines = {name: routes.engine_path(work, MODEL, name) for name in BUILD_FLAGS if with_engines}
    command = [
        sys.executable,
        "-m",
        "modelgym_cli",
        "build",
        onnx,
        "-q",
        f"--max-batch={BATCH}",
        f"--pin=batch={BATCH}",
    ]
    builds = [
        subprocess.Popen([*command, "-o", engine, *BUILD_FLAGS[name]])
        for name, engine in engines.items()
        if not engine.exists()
    ]
    exit_codes = [build.wait() for build in builds]
    if any(exit_codes):
        sys.exit("An engine could not be built.")


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def time_engine_calls(work: Path) -> bool:
    """Print `Engine.run` beside its GPU time, and return whether the uint8 engine meets its target."""
    print(f"| Input, batch {BATCH} | GPU ms | Engine.run ms | Ratio |")
    floats = routes.make_feed(MODEL, BATCH)["pixel_values"]
    pixels = np.random.default_rng(0).integers(0, 256, (BATCH, 224, 224, 3), np.uint8)
    ratios = {}
    for name, array in (("float", floats), ("uint8", pixels)):
        with modelgym_cli.Engine(routes.engine_path(work, MODEL, name)) as engine:
            call = partial(engine.run, {"pixel_values": array})
            whole = 1000 * statistics.median([seconds(call) for _ in range(120)][20:])
            gpu = statistics.median(engine.gpu_times({"pixel_values": array}, 100))
        ratios[name] = whole / gpu
        print(f"| {name} | {gpu:.2f} | {whole:.2f} | {ratios[name]:.2f} |", flush=True)
    return ratios["uint8"] <= MAX_OVERHEAD


def centre_crop(image: Image.Image) -> Image.Image:
    """Crop as transformers does. torchvision's CenterCrop costs the same, but rounds its offset to even."""
    left, top = ((edge - 224) // 2 for edge in image.size)
    return image.crop((left, top, left + 224, top + 224))


def transform(normalize: bool) -> Callable[[Path], object]:
    """Return torchvision's usual steps for a file. Without `normalize`, the pixels stay uint8."""
    from torchvision import transforms

    steps = [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), centre_crop]
    if normalize:
        steps += [transforms.ToTensor(), transforms.Normalize(PROCESSOR["image_mean"], PROCESSOR["image_std"])]
    else:
        steps.append(transforms.PILToTensor())
    composed = transforms.Compose(steps)
    return lambda path: composed(Image.open(path).convert("RGB"))


class Jpegs:
    """A data set for a DataLoader."""

    def __init__(self, files: list[Path], read: Callable[[Path], object]) -> None:
        self._files = files
        self._read = read

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> object:
        return self._read(self._files[index])


def pytorch_route(module, files: list[Path], normalize_on_device: bool) -> Callable[[], np.ndarray]:
    """Return a function that gives every file's logits. The DataLoader's processes live on between calls."""
    import torch

    loader = torch.utils.data.DataLoader(
        Jpegs(files, transform(normalize=not normalize_on_device)),
        BATCH,
        num_workers=CORES,
        pin_memory=module.device.type == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    mean, std = (
        255 * torch.tensor(PROCESSOR[key], device=module.device)[:, None, None] for key in ("image_mean", "image_std")
    )

    @torch.inference_mode()
    def logits() -> np.ndarray:
        results = []
        for batch in loader:
            pixels = batch.to(module.device, non_blocking=True)
            if normalize_on_device:
                pixels = (pixels - mean) / std
            results.append(module(pixels.to(module.dtype, memory_format=torch.channels_last)).logits)
        return torch.cat(results).float().cpu().numpy()

    return logits


def time_folder(work: Path, model: Path, on_gpu: bool) -> bool:
    """Print each route's rate after a first pass, and return whether `run` is right and meets its target."""
    import torch
    import transformers

    files = sorted((work / "jpegs").iterdir())
    module = transformers.AutoModelForImageClassification.from_pretrained(work / MODEL).eval()
    if on_gpu:
        module.to("cuda", torch.float16, memory_format=torch.channels_last)
    with modelgym_cli.Pipeline(model) as pipeline:
        calls = {
            PEER: pytorch_route(module, files, normalize_on_device=False),
            f"{PEER}, normalized on the device": pytorch_route(module, files, normalize_on_device=True),
            "mgym run": partial(modelgym_cli.run, pipeline, work / "jpegs", work / "logits.npy"),
        }
        began = time.perf_counter()
        expected = calls[PEER]()
        first = {PEER: time.perf_counter() - began} | {name: seconds(calls[name]) for name in calls if name != PEER}
        rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in calls}
    print(f"\n| {len(files):,} JPEGs, {CORES} cores | Images a second, first pass | Later | mgym run is |")
    for name in calls:
        rates = f"{len(files) / first[name]:,.0f} | {len(files) / best[name]:,.0f}"
        print(f"| {name} | {rates} | {best[name] / best['mgym run']:.2f}x |")
    print(f"The simd extra is {'installed' if simd.IS_INSTALLED else 'not installed'}.")
    error = np.linalg.norm(np.load(work / "logits.npy") - expected) / np.linalg.norm(expected)
    print(f"The logits differ from PyTorch's by {error:.1e} (relative L2).", flush=True)
    return error <= MAX_ERROR and (not on_gpu or best[PEER] / best["mgym run"] >= MIN_SPEEDUP)


def time_preprocessing(work: Path) -> None:
    """Print the CPU time from a file to one model input, and how far threads alone scale."""
    import torch
    import transformers

    torch.set_num_threads(1)
    files = sorted((work / "jpegs").iterdir())[:DISTINCT_JPEGS]
    readers = {}
    for dtype, shape in (("uint8", ("batch", 224, 224, 3)), ("float32", ("batch", 3, 224, 224))):
        signature = Signature((TensorSpec("pixel_values", dtype, shape),), ())
        readers[dtype] = ImageReader(signature, modelgym_cli.DataOptions(), Processor([str(work / MODEL)]), {})
    calls = {
        f"mgym, {dtype}": lambda path, reader=reader: reader.stack([reader.prepare(path)])
        for dtype, reader in readers.items()
    }
    calls["torchvision's transforms"] = transform(normalize=True)
    for kind in (transformers.ConvNextImageProcessorPil, transformers.ConvNextImageProcessor):
        processor = kind.from_pretrained(work / MODEL)
        calls[kind.__name__] = lambda path, processor=processor: processor(Image.open(path), return_tensors="pt")
    times = {name: [] for name in calls}
    for path in files:
        for name, call in calls.items():
            began = time.thread_time()
            call(path)
            times[name].append(time.thread_time() - began)
    print("| Preprocessing | CPU ms an image |")
    for name, taken in times.items():
        print(f"| {name} | {1000 * sum(taken) / len(taken):.2f} |")
    with ThreadPoolExecutor(CORES) as pool:
        taken = seconds(lambda: list(pool.map(readers["uint8"].prepare, files * CORES)))
    print(f"{CORES} threads alone prepare {len(files) * CORES / taken:,.0f} images a second.")


def main(arguments: argparse.Namespace) -> int:
    """Return 1 if a result is wrong or a target is missed."""
    work, on_gpu = arguments.work, not arguments.no_engine
    work.mkdir(parents=True, exist_ok=True)
    os.environ["MGYM_CACHE"] = str(work / "kernels")
    prepare(work, arguments.photos, arguments.images, with_engines=on_gpu and not arguments.per_image)
    if arguments.per_image:
        time_preprocessing(work)
        return 0
    # Running the engines also compiles their kernels, which is part of preparing.
    is_light = not on_gpu or time_engine_calls(work)
    if arguments.prepare_only:
        return 0
    model = routes.engine_path(work, MODEL, "uint8") if on_gpu else routes.onnx_path(work, MODEL, "mgym")
    is_fast = time_folder(work, model, on_gpu)
    return 0 if is_light and is_fast else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the JPEGs, the model and the engines")
    parser.add_argument("--photos", type=Path, help="a folder of photos, where scikit-image is not installed")
    parser.add_argument("--images", type=int, default=4096, help="how many JPEGs to write")
    parser.add_argument("--prepare-only", action="store_true")
    parser.add_argument("--per-image", action="store_true")
    parser.add_argument("--no-engine", action="store_true")
    sys.exit(main(parser.parse_args()))
