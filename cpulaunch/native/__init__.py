"""All C: the kernels of --fast, built into one library for each vector width, and the tensor allocator."""
