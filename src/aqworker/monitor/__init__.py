"""The monitors. `Monitor` watches and acts; `terminal` and `web` are two faces of it."""
