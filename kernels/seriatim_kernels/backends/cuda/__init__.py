"""The CUDA back end, which generates C++ and runs it on an NVIDIA GPU through CuPy. Start at kernel.py."""
