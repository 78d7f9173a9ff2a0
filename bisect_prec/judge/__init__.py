"""What "passes" means. The analysis, its probes, `fix`, repros and `hunt` all ask the one Judge."""
