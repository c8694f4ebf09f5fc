"""A 16-entry table as the `LookupTable` of csrc/gpu/decoders/table.h."""

from functools import cache

import torch
from torch import Tensor

_SMALLEST_ENTRY = 64  # Keeps both terms normal in float16, and ratios up to 1023 finite.
_RELATIVE_TOLERANCE = 2**-22  # Of an entry: the rounding of the float32 that defines it.


def _list_words(tensor: Tensor) -> list[str]:
    words = tensor.contiguous().view(-1).view(torch.int32).tolist()
    return [f"{word % 2**32:#x}u" for word in words]


@cache
def format_lookup_table(entries: tuple[float, ...], dtype: torch.dtype) -> str:
    """Returns the C++ type of a table whose terms of `dtype` add up to multiples of `entries`."""
    values = torch.tensor(entries, dtype=torch.float64, device="cpu")
    # In units of the smallest entry, a table of small integers or their fractions needs one term.
    unit = values.abs()[values != 0].min() / _SMALLEST_ENTRY
    unit = torch.ones_like(unit) if dtype == torch.float32 else unit
    values = values / unit.float()
    terms = [values.to(dtype)]
    remainder = values - terms[0]
    if (remainder.abs() > _RELATIVE_TOLERANCE * values.abs()).any():
        terms.append(remainder.to(dtype))
    planes = torch.stack(terms).unsqueeze(2).view(torch.uint8).transpose(1, 2)
    return f"LookupTable<{', '.join([*_list_words(unit.float()), *_list_words(planes)])}>"
