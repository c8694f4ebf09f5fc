"""From a call to a plan, in pure functions: no tensors, no device, no compiler."""
