"""GPUs and TPUs: compiled for with no device, or run on one by `on_device.py`."""
