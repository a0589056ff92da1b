"""What a cluster's node says about itself."""

import json
from dataclasses import asdict

from modelgym_cli.files.digests import digest_of
from modelgym_cli.trt.cuda import find_gpu
from modelgym_cli.trt.sdk import SDK_MODULES, sdk_choice, sdk_stamp


def sdk_digests() -> dict[str, str]:
    """Return, for each value of --sdk, a hash that changes with the release that it would load."""
    return {choice: digest_of(sdk_stamp(choice)) for choice in ("auto", *SDK_MODULES)}


def describe() -> str:
    """Return this machine's GPU and SDKs as one line of JSON."""
    gpu = find_gpu()
    return json.dumps({"gpu": asdict(gpu) if gpu else None, "sdks": sdk_digests(), "default_sdk": sdk_choice(None)})
