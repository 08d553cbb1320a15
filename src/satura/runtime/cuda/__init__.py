"""The CUDA back end: nvrtc.py compiles, driver.py is the queue, and streams.py runs on a caller's own stream."""
