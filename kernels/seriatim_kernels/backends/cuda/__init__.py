"""The CUDA back end generates C++, and runs it on an NVIDIA GPU through CuPy. Start at kernel.py."""
