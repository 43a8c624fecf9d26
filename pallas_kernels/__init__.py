"""Attention and importance over paged KV: GPU and CPU kernels beside their XLA references. Internal to jblend.

Axis names, here and in jblend: `tokens` (the flat batch), `sequences`, `heads` (of queries), `kv_heads`, `head_dim`,
`rows` (tokens x the query heads that share a KV head), `layers`, `picked` (some of the layers), `pages`, `page_size`,
`width` (the pages of one table), `context` (width x page_size), `hidden`, `vocabulary`.
"""
