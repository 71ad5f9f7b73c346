"""Which implementation runs: the registry, selection, and the record of what ran."""
