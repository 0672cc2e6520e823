"""What decides when a job may start: limits, order, fairness and debouncing.

A job that has any of these is *keyed*. It waits in the store, as drivers/waitlists.py describes.
"""
