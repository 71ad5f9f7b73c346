"""One folder per op or family: `spec.py`, and tuned kernels in `cpu.py` and `gpu.py`."""
