"""Paged attention and key importance: GPU and CPU kernels beside their XLA references. Internal to jblend.

Start at attention.py, the one interface to the back ends: xla.py (the reference), triton.py, mosaic.py and cpu/.
dense.py is attention with no pages, for gradients.

The words used throughout:
    row: One query head of one token. The `group` heads that share a KV head are packed: row = token * group + head.
    run: The consecutive rows of one sequence in the flat batch. A decode is a short run, and a prefill a long one.
    tile, block: As in FlashAttention, a tile of query rows visits the keys one block at a time.
    split: One of the shares into which split-K cuts a tile's blocks. The shares are merged by their log-sum-exp (lse).
    plane: One KV head of one layer.
    position, slot: A token's index in its sequence, and its place in the pool: page * page_size + offset.
    probe mask: Nonzero at the slots that a probe must not attend to.

Axis names, here and in jblend: `tokens` (the flat batch), `sequences`, `heads` (of queries), `kv_heads`, `head_dim`,
`rows` (tokens x group), `layers`, `picked` (the layers that one call covers), `pages`, `page_size`, `width` (the pages
of one page table), `context` (width x page_size), `hidden`, `vocabulary`.
"""
