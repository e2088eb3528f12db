"""The torch.compile backend and `fuse`. Its modules import much of torch's compiler, so they load at first use."""
