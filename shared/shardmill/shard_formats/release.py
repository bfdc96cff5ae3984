"""The files at a release's root, which describe its shards."""

INDEX_FILE, LOCK_FILE, MANIFEST_FILE = "shardmill.json", "shardmill.lock", "MANIFEST.sha256"
FORMAT = 3  # the index's
LARGEST_JSON = 1 << 30  # bytes of any of them
