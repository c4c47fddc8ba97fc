"""PyTorch: its ops, the torch.compile backend, from_torch and the attention op."""
