"""Decides where texts are cut."""

from modelgym_cli.api.pipeline.model import LoadedModel
from modelgym_cli.data.processor import read_settings
from modelgym_cli.data.sentence_config import TextSettings
from modelgym_cli.data.text import token_input
from modelgym_cli.errors import InputError

# transformers writes 1e30 for a tokenizer with no limit.
_NO_LIMIT = 10**9
_WHEN_UNSTATED = 512
_AS_THE_LIBRARY = "The model's own library cuts there too."


def token_limit(model: LoadedModel, settings: TextSettings, asked: int | None) -> tuple[int, str]:
    """Return the most tokens to keep of a text, and a hint on how to keep more.

    That is `asked`, or else the length at which the model's own library cuts, unless the file or engine takes fewer.
    """
    most, how_to_raise = _most_that_runs(model)
    if asked is not None and asked > most:
        raise InputError(
            f"--seq-len is {asked}, and the model takes {most} tokens.", f"Give {most} or less. {how_to_raise}"
        )
    stated = read_settings(model.processor.file("tokenizer_config.json")).get("model_max_length") or _NO_LIMIT
    wanted = asked or settings.max_tokens or stated
    if min(wanted, most) >= _NO_LIMIT:
        return _WHEN_UNSTATED, "The model states no limit. A larger --seq-len keeps more."
    # A longer engine would still be given texts of the library's length.
    if most >= wanted == settings.max_tokens:
        return int(wanted), _AS_THE_LIBRARY
    if most <= wanted:
        return most, how_to_raise if most < stated or most < wanted else "The model takes no more."
    if asked:
        return asked, "A larger --seq-len keeps more."
    return int(wanted), _AS_THE_LIBRARY


def _most_that_runs(model: LoadedModel) -> tuple[int, str]:
    ids = token_input(model.signature)
    if model.runner.profiles:
        longest = max(profile[ids.name].max[1] for profile in model.runner.profiles)
        return longest, "To keep more, build the engine with a larger --seq-len."
    if isinstance(ids.axes[1], int):
        return ids.axes[1], "The model's length is fixed. To keep more, export it with a larger --seq-len."
    limit = model.signature.axis_limits.get(ids.axis_name(1))
    positions = model.processor.config().get("max_position_embeddings") or 0
    return (limit and limit.max) or (positions if positions > 0 else _NO_LIMIT), "The model takes no more."
