"""What a Triton Inference Server model repository holds."""
