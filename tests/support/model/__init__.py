"""A test that crosses features at random, and compares what happens with a model of the manual.

| Module | Its job |
|---|---|
| `scripts` | The work that a scenario sends, and the steps that it takes, as plain data |
| `generate` | Makes a scenario from a seed |
| `tasks` | The tasks, which follow their scripts and write in the ledger |
| `play` | Takes the steps, against real workers on SQLite |
| `endings` | The model of how work may end |
| `histories` | The model of which runs may happen on the way, and in which order |

A seed fixes the steps, but not how the workers interleave. So no rule may depend on timing.
"""
