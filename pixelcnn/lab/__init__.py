"""Is a gap real, and where does it come from? Sweeps, reports, audits and plans."""
