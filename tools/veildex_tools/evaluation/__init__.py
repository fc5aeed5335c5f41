"""Measure accuracy and workload on labelled embeddings. docs/reproduction.md defines every figure.

`splits` draws a round's references and probes, `trials` compares them with the server's own kernels,
`rates` counts the errors and `tables` averages the rounds. `experiment` runs all that for each of
`settings`, and `shortfalls` says what a small file cannot show. `report` and `figures` present the
results beside the `published` figures.
"""
