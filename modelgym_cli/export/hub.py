"""Prepares a transformers checkpoint for export, from its task, signature and processor."""

from typing import Any

import torch
import transformers

from modelgym_cli.errors import InputError
from modelgym_cli.export import decoders, tasks
from modelgym_cli.export.checkpoint import Checkpoint
from modelgym_cli.export.components import tower
from modelgym_cli.export.examples import ExampleMaker, Examples, Part, arguments_of, without_cache
from modelgym_cli.export.job import ExportJob, Tensors
from modelgym_cli.export.pooling import SentenceHead, sentence_modules
from modelgym_cli.export.processors import Processors
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.export.tasks import FEATURES, SENTENCE_EMBEDDING, Task

_SEQ2SEQ_TASKS = (tasks.TEXT_TO_TEXT, tasks.SPEECH_TO_TEXT, tasks.IMAGE_TO_TEXT)


def jobs_for_checkpoint(request: ExportRequest) -> list[ExportJob]:
    """Load a Hub id or a model folder, and return a job for each ONNX file that it gives."""
    asked_tasks = tasks.tasks_named(request.task) if request.task else ()
    checkpoint = Checkpoint(name=request.source, revision=request.revision, trust_remote_code=request.trust_remote_code)
    config = checkpoint.load(transformers.AutoConfig)
    task = tasks.task_for(config, asked_tasks, has_pooling=bool(sentence_modules(checkpoint)))
    if not asked_tasks and task.name in (FEATURES.name, "fill-mask") and hasattr(config, "vocab_size"):
        checkpoint.warn_if_unreachable(
            "modules.json",
            f"If it is a sentence encoder, this {task.name} export lacks its pooling: export it once online. "
            f"If not, --task {task.name} says so.",
        )
    is_seq2seq = task in _SEQ2SEQ_TASKS and getattr(config, "is_encoder_decoder", False)
    if request.with_cache:
        _check_cache_applies(task, is_seq2seq, request.component)
    model, missing_weights = _load_model(checkpoint, task, request.attention)
    maker = ExampleMaker(
        request=request,
        checkpoint=checkpoint,
        processors=Processors(checkpoint, config),
        trained_length=_trained_length(checkpoint, task),
    )
    if is_seq2seq and request.component in (None, "encoder", "decoder"):
        parts = _encoder_and_decoder(model, maker)
    elif request.component:
        parts = [tower(model, request.component, maker)]
    elif request.with_cache:
        parts = [decoders.with_cache(model, maker.text(model), decoders.causal_step, request.dynamic_seq)]
    else:
        parts = [_whole_model(model, task, maker, missing_weights)]
    return [
        ExportJob(
            module=model,
            call=part.call,
            examples=part.examples.tensors,
            source=request.source,
            revision=checkpoint.commit(),
            task=task.name,
            component=part.component,
            axes=part.examples.axes,
            limits=part.examples.limits,
            value_ranges=part.examples.value_ranges,
            missing_weights=missing_weights,
            write_processor=maker.processors.write,
        )
        for part in parts
    ]


def _check_cache_applies(task: Task, is_seq2seq: bool, component: str | None) -> None:
    if not is_seq2seq and task != tasks.TEXT_GENERATION:
        raise InputError(f"--with-cache is for decoders, and this is a {task.name} export.", "Drop it, or set --task.")
    includes_decoder = component is None or (is_seq2seq and component == "decoder")
    if not includes_decoder:
        raise InputError(f"--with-cache does not apply to --component {component}.", "Drop one of the two.")


def _load_model(checkpoint: Checkpoint, task: Task, attention: str | None) -> tuple[Any, tuple[str, ...]]:
    """Return the model in fp32, and the names of the weights that the checkpoint lacks."""
    # The seed makes those weights the same in every export.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, report = checkpoint.load(
            task.auto_class, dtype=torch.float32, attn_implementation=attention, output_loading_info=True
        )
    return model.eval(), tuple(sorted(report["missing_keys"]))


def _trained_length(checkpoint: Checkpoint, task: Task) -> int | None:
    if task != SENTENCE_EMBEDDING:
        return None
    settings = checkpoint.json("sentence_bert_config.json") or {}
    checkpoint.warn_if_unreachable("sentence_bert_config.json", "The length that it was trained on is not applied.")
    return settings.get("max_seq_length")


def _encoder_and_decoder(model: Any, maker: ExampleMaker) -> list[Part]:
    """Return both parts of an encoder-decoder model, or the one that `--component` names."""
    examples = maker.main_input(model.get_encoder())

    def encode(module: Any, inputs: Tensors) -> Tensors:
        return {"last_hidden_state": module.get_encoder()(**inputs, **examples.options).last_hidden_state}

    encoder = Part(examples=examples, call=encode, component="encoder")
    decoder = decoders.seq2seq_decoder(model, maker, examples)
    return [part for part in (encoder, decoder) if maker.request.component in (None, part.component)]


def _whole_model(model: Any, task: Task, maker: ExampleMaker, missing_weights: tuple[str, ...]) -> Part:
    # The features of an encoder-decoder model are its encoder's, as in sentence-t5.
    only_encoder = task in (FEATURES, SENTENCE_EMBEDDING) and "decoder_input_ids" in arguments_of(model)
    body = model.get_encoder() if only_encoder else model
    examples = _task_examples(body, task, maker)
    options = {**examples.options, **without_cache(body), "return_dict": True}
    outputs = list(task.outputs)
    # An untrained pooler's output is meaningless.
    if "pooler_output" in outputs and any(name.startswith("pooler.") for name in missing_weights):
        outputs.remove("pooler_output")
    if task == SENTENCE_EMBEDDING:
        model.sentence_head = SentenceHead(maker.checkpoint).eval()

    def call(module: Any, inputs: Tensors) -> Tensors:
        forward = module.get_encoder() if only_encoder else module
        result = forward(**inputs, **options)
        if task == SENTENCE_EMBEDDING:
            return {"sentence_embedding": module.sentence_head(result.last_hidden_state, inputs["attention_mask"])}
        return {name: result[name] for name in outputs if name in result}

    return Part(examples=examples, call=call)


def _task_examples(model: Any, task: Task, maker: ExampleMaker) -> Examples:
    if task == tasks.IMAGE_TEXT_PAIRS:
        return maker.image(model) | maker.text(model, batch_axis="texts")
    if task == tasks.IMAGE_TO_TEXT:
        if getattr(model.config, "image_token_id", None) is not None:
            raise InputError(
                f"{type(model).__name__} splices image features into its prompt, which no fixed graph can do.",
                "Export its image encoder with --component vision.",
            )
        return maker.image(model) | maker.text(model)
    return maker.main_input(model)
