"""Back ends that keep tensors on NVIDIA GPUs. Their libraries are imported on first use."""
