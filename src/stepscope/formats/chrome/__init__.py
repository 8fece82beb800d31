"""Chrome trace JSON, before any one producer's meaning is put on it."""
