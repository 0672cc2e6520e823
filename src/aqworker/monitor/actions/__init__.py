"""What an operator can do from a monitor. Each action returns a report, or raises."""
