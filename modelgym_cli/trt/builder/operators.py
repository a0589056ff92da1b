"""Asks the installed SDK which ONNX operators it can build."""

from collections.abc import Iterable

from modelgym_cli.errors import UnavailableError
from modelgym_cli.trt.builder.compiler import create_builder
from modelgym_cli.trt.cuda import find_gpu
from modelgym_cli.trt.log import sdk_logger, transcript
from modelgym_cli.trt.sdk import Sdk


def unsupported_operators(sdk: Sdk, operators: Iterable[str]) -> list[str]:
    """Return the operators that neither the SDK nor a registered plugin can build. Each is 'Op' or 'domain::Op'."""
    if not sdk.builds_without_gpu and find_gpu() is None:
        raise UnavailableError(f"{sdk} needs a GPU to list its operators.")
    unsupported = []
    with transcript() as log:
        builder = create_builder(sdk, log)
        network = builder.create_network(0)
        parser = sdk.api.OnnxParser(network, sdk_logger(sdk))
        plugins = {creator.name for creator in sdk.api.get_plugin_registry().all_creators}
        for operator in operators:
            name = operator.rpartition("::")[2]
            if name in sdk.unbuildable_operators or not (parser.supports_operator(name) or name in plugins):
                unsupported.append(operator)
    return unsupported
