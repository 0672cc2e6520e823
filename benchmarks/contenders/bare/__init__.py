"""The bare loop on each server, in a module that is named as the scheme of its URL."""
