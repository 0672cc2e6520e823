"""The migrations of the installed app."""
