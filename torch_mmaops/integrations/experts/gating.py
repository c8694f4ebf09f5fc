"""The gating functions of transformers' experts that `moe` computes."""

from typing import Any, NamedTuple


class Gating(NamedTuple):
    """`limit` and `alpha` name attributes of the module, which each call reads."""

    activation: str | None = None  # None is the module's own.
    limit: str | None = None
    alpha: str | None = None
    up_offset: float = 0.0
    clamps_activation: bool = False  # Unlike `moe`, which clamps its input.


PLAIN_GATING = Gating()
_GPT_OSS_GATING = Gating("silu", "limit", "alpha", 1.0)
# By the class that defines `_apply_gate`.
_GATINGS = {
    "_default_apply_gate": PLAIN_GATING,
    "BeamExperts": PLAIN_GATING,
    "DeepseekV4Experts": Gating(limit="limit"),
    "GptOssExperts": _GPT_OSS_GATING,
    "OpenAIPrivacyFilterExperts": _GPT_OSS_GATING,
    "MiniMaxM3VLExperts": Gating("silu", "swiglu_limit", "swiglu_alpha", 1.0),
    **dict.fromkeys(
        ("Glm5NextTextExperts", "HYV4Experts", "HYV4VLExperts"), Gating("silu", "swiglu_limit")
    ),
    **dict.fromkeys(
        ("BailingHybridExperts", "Step3p7Experts"), Gating(limit="limit", clamps_activation=True)
    ),
}


def find_gating(module: Any) -> Gating | None:
    """Returns None if only the module's own `_apply_gate` computes it."""
    function = getattr(module, "_apply_gate", None)
    if function is None:
        return PLAIN_GATING
    if not str(getattr(function, "__module__", "")).startswith("transformers."):
        return None
    return _GATINGS.get(function.__qualname__.partition(".")[0])
