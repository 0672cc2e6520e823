"""Tasks that wait for other jobs. A coroutine gives up its slot and its prefetch meanwhile.

Nothing here runs for a task until one of its runs has waited.
"""
