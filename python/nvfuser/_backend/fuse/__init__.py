"""`fuse`: tracing a plain function, and knowing when its trace no longer holds."""
