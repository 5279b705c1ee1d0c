"""Verglas's ops on PyTorch tensors, with autograd, autocast, `torch.compile` and CUDA graphs.

Each function takes `engine`, the name of the one engine to use. By default the fastest that applies is chosen.
"""
