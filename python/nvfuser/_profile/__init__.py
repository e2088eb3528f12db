"""Where the time of a whole step goes: `nvfuser.profile`."""
