"""The conformance suite: every case, on every kernel of every available backend.

An operation brings an oracle and a table of `Case`s, each of which builds `Problem`s. The rest knows no operation:
`plan` pairs cases with kernels, a `Stage` runs a problem in poisoned and guarded memory, and `clauses` has what the
contract asks of every operation. In `hal conformance`, the `runner` hands each `Job` to a `worker` process, and gathers
`findings`, which `report` prints and `export` writes to files.
"""
