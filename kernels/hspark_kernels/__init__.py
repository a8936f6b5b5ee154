"""The decode step's device work: Triton kernels, each beside its torch twin.

`lookup`, `price`, `choose`, `allocate`, `pack`, `schedule`, `sample`, `accept` and `learn` run in
that order. None reads a device value on the host, and every shape follows from the shapes of the
inputs, so a CUDA graph can hold them. Tensors are contiguous; token ids are int64 everywhere except
in the history.

Shapes are written in these words:
    batch    requests in the step
    pool     requests that the server can hold; each is known by its index in SGLang's request pool
    gamma    tokens in the drafter's block
    grafts   gamma + 1 candidate chains: candidate j is the block's first j tokens, then a copy
    chain    the longest chain, in tokens
    tier     rows that the target verifies: an anchor a request, granted tokens, then padding
"""
