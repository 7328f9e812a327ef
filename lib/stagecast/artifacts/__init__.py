"""Files and their identity: paths, content keys, atomic writes, the store, provenance."""
