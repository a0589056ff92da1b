"""Takes trained models of each common kind from the Hub to a checked fp16 engine, with no flags.

    python examples/model_zoo.py WORK_FOLDER [MODEL...]

It prints the table in docs/exporting.md. It needs the `timm` extra and an SDK, and no GPU: each
engine is built, and its graph is checked on the CPU.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

MODELS = (
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-cased-distilled-squad",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "facebook/detr-resnet-50",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
)


def mgym(*words: object) -> dict:
    """Run an mgym command, and return its JSON result."""
    command = [sys.executable, "-m", "modelgym_cli", *map(str, words), "--json", "--quiet"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    if "error" in result:
        raise RuntimeError(f"{words[0]}: {result['error']['message']}")
    return result


def worst_error(verified: dict) -> float:
    """Return the largest relative L2 error in a result of `verify`."""
    errors = []
    for stage in verified["stages"]:
        errors += [output["relative_l2"] or 0 for output in stage["outputs"]]
    return max(errors)


def check(model: str, folder: Path) -> bool:
    """Export, build and verify the model, print a row for each of its files, and return whether all passed."""
    exported = mgym("export", model, "-o", folder / "model.onnx")
    passed = True
    for part in exported["parts"] or [exported]:
        built = mgym("build", part["output"])
        verified = mgym("verify", part["output"], built["engine"], "--no-engine")
        worst = worst_error(verified)
        name = f"{model}, {part['component']}" if part["component"] else model
        outcome = "passed" if verified["passed"] else "FAILED"
        print(f"| {name} | {part['task']} | {part['relative_l2']:.0e} | {worst:.1e} | {outcome} |", flush=True)
        passed &= verified["passed"]
    return passed


def main(work: Path, models: Sequence[str]) -> int:
    """Print the table, and return 1 if any model failed."""
    work.mkdir(parents=True, exist_ok=True)
    print("| Model | Task | ONNX against PyTorch | fp16 against ONNX | verify |\n|---|---|---|---|---|")
    all_passed = True
    for model in models:
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            try:
                all_passed &= check(model, Path(scratch))
            except RuntimeError as error:
                print(f"| {model} | | | | {error} |", flush=True)
                all_passed = False
    return 0 if all_passed else 1


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:] or MODELS))
