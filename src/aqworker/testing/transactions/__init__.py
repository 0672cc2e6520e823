"""`options(transaction=...)` under a harness, on whatever database the test has."""
