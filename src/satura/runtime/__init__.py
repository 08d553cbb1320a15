"""Turns generated source into native code, and plans into executables that run on a CPU or a GPU.
The compiler and the search enter through binding.py, and saved programs through plan_files.py."""
