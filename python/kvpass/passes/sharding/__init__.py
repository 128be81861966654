"""The parts of `shard`, and the selection of heads that `replicate-kv-heads` uses too."""
