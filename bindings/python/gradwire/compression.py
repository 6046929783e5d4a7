"""Reads the ways in which Python names a codec: a string, a dict, or None."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from gradwire._core import Compression
from gradwire.errors import InvalidArgument

CompressionSpec: TypeAlias = str | Mapping[str, Any] | Compression | None

_PARAMETER_OF = {"2bit": "threshold", "threshold": "threshold", "topk": "ratio"}


def parse_compression(spec: CompressionSpec) -> Compression | None:
    """Checks `spec` and returns its codec, or None for no compression.

    Every `compression=` argument takes the result too, so a hot loop can parse once.
    """
    if spec is None:
        return None
    if isinstance(spec, str):
        codec = _from_text(spec)
    elif isinstance(spec, Compression):
        codec = spec
    elif isinstance(spec, Mapping):
        codec = _from_text(_as_text(spec))
    else:
        raise InvalidArgument(
            'compression must be a string such as "topk:0.01" or a dict such as '
            f'{{"type": "2bit", "threshold": 0.5}}, not {spec!r}'
        )
    return codec if codec.enabled else None


@functools.lru_cache(maxsize=64)
def _from_text(spec: str) -> Compression:
    return Compression(spec)


def _as_text(spec: Mapping[str, Any]) -> str:
    kind = spec.get("type")
    if not isinstance(kind, str):
        raise InvalidArgument(f'the compression {spec!r} needs a "type", such as "2bit" or "topk"')
    _from_text(kind)  # an unknown codec is the first thing to report

    parameter = _PARAMETER_OF.get(kind)
    accepted = ["type", *([parameter] if parameter else [])]
    accepted += ["error_feedback"] if _from_text(kind).keeps_residual else []
    for key in spec:
        if key not in accepted:
            raise InvalidArgument(
                f"the compression {kind!r} has no option {key!r}; it takes {', '.join(accepted)}"
            )

    text = kind
    if parameter is not None and parameter in spec:
        try:
            text += f":{float(spec[parameter])!r}"
        except (TypeError, ValueError):
            raise InvalidArgument(
                f"the {parameter} of {kind!r} must be a number, not {spec[parameter]!r}"
            ) from None
    error_feedback = spec.get("error_feedback", True)
    if error_feedback not in (True, False):
        raise InvalidArgument(f"error_feedback must be True or False, not {error_feedback!r}")
    return text if error_feedback else f"{text},error_feedback=false"
