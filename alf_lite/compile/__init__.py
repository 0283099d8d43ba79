"""Trace a function's tensor operations once, and run them again as C++ or as a CUDA graph, without its Python."""
