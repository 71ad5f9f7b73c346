"""vLLM loads `register` in each of its processes. It does nothing unless LAYEROPS_VLLM=1."""

import os


def register() -> None:
    if os.environ.get("LAYEROPS_VLLM", "0").strip().lower() in ("1", "true", "yes", "on"):
        from layerops.integrations.vllm_layers import swap_in

        swap_in()
