"""From a plan to launches: back ends, compilers, drivers and the kernel cache."""
