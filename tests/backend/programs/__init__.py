"""Random PyTorch programs, run through torch.compile and `fuse` and compared with eager."""
