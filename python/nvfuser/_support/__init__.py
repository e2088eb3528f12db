"""Small things that every layer uses: dtypes, devices, meshes, locks and files."""
