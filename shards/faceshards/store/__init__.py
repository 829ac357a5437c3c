"""The on-disk shard format and its writer."""
