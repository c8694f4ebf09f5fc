"""How weights are laid out in memory: intrinsics, swizzles, formats and packing."""
