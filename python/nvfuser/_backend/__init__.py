"""The torch.compile backend and `fuse`. Most modules import much of torch's compiler, and load at first use."""
