"""Our kernels for the CPU: the C sources, their compiler, and the library that it makes."""
